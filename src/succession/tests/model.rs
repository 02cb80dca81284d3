//! Which events may come next in a [`World`], for the model checker.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};

use stateright::{Model, Property};

use super::world::{Bug, Event, INCUMBENT, Rank, Shape, World};
use crate::succession::Role;

pub const ONE_SUCCESSOR: &str = "no group has two successors";
pub const RISING_EPOCHS: &str = "no two groups have the same epoch";
pub const TAKEOVER: &str = "a replacement forms a group";
pub const HALF_GOES_ON: &str = "half of the ranks or fewer go on";
pub const SECOND_TAKEOVER: &str = "a group takes over from one whose welcomes were lost";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grain {
    /// Every message and event is a step of its own. Each rank calls `recover` up to this many times.
    Events { recoveries: usize },
    /// Ranks still read their messages one at a time. But they apply and end just before a coordinator
    /// proposes, and a coordinator reads all its messages at once. Worlds that differ only in the
    /// numbering of their ranks count as one. A rank may call `recover` once for each round.
    Rounds,
}

#[derive(Clone, Copy, Debug)]
pub struct Succession {
    pub size: usize,
    pub role: Role,
    pub replacements: usize,
    /// How many proposals are made in all.
    pub rounds: usize,
    pub grain: Grain,
    pub bug: Option<Bug>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct State(World, Grain);

impl Hash for State {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self(world, Grain::Rounds) = self else { return self.0.hash(hasher) };
        let hash = |rank| BuildHasherDefault::<DefaultHasher>::default().hash_one(rank);
        let in_any_order = world.ranks.iter().map(hash).fold(0, u64::wrapping_add);
        (in_any_order, &world.rounds).hash(hasher);
    }
}

/// What a rank has to do with a round.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Part {
    Applies,
    IsUnreachable,
    Ends,
}

fn shapes(applicants: &[usize]) -> impl Iterator<Item = Shape> {
    let excludable = applicants.iter().filter(|_| applicants.len() > 1);
    let exclusions = excludable.map(|&rank| Shape { excluded: Some(rank), newcomers: 0 });
    (0..2).map(|newcomers| Shape { excluded: None, newcomers }).chain(exclusions)
}

impl Succession {
    fn single_events(&self, world: &World, recoveries: usize, events: &mut Vec<Event>) {
        for (rank, state) in world.ranks.iter().enumerate() {
            if !state.has_ended && state.entered.is_empty() {
                events.push(Event::End { rank });
            }
            if !state.has_ended && state.connections.len() < recoveries {
                events.extend(
                    (0..=self.replacements).map(|coordinator| Event::Recover { rank, coordinator }),
                );
            }
            events.extend([Event::Observe { rank }, Event::Refuse { rank }]);
            for (connection, it) in state.connections.iter().enumerate() {
                events.extend(it.applicant.map(|_| Event::GiveUp { rank, connection }));
                if !it.is_given_up && it.up.unread() > 0 {
                    events.push(Event::CoordinatorReads { rank, connection });
                }
            }
        }
        for coordinator in 0..=self.replacements {
            let has_applied = |&rank: &usize| world.application(rank, coordinator).is_some();
            let applicants = Vec::from_iter((0..self.size).filter(has_applied));
            events.extend(shapes(&applicants).map(|shape| Event::Poll { coordinator, shape }));
        }
    }

    /// Every way to give each rank a part in a round, except those that only swap ranks that are alike.
    fn casts(&self, world: &World, coordinator: usize) -> Vec<Vec<Part>> {
        let mut casts = vec![Vec::new()];
        for (rank, state) in world.ranks.iter().enumerate() {
            let twin = world.ranks[..rank].iter().rposition(|it| it == state);
            let parts =
                [Part::Applies, Part::IsUnreachable, Part::Ends].into_iter().filter(|part| {
                    match part {
                        Part::Applies => !state.has_ended && state.entered.is_empty(),
                        Part::IsUnreachable => true,
                        Part::Ends => !state.has_ended && coordinator == INCUMBENT,
                    }
                });
            let extend = |cast: &Vec<Part>, part| {
                twin.is_none_or(|twin| cast[twin] <= part).then(|| [&cast[..], &[part]].concat())
            };
            casts = parts
                .flat_map(|part| casts.iter().filter_map(move |cast| extend(cast, part)))
                .collect();
        }
        casts
    }

    /// The events that lead up to a round with this cast.
    fn gather(world: &World, coordinator: usize, cast: &[Part]) -> Vec<Event> {
        let mut events = Vec::new();
        for (rank, (state, part)) in world.ranks.iter().zip(cast).enumerate() {
            let (applied, next) = (world.application(rank, coordinator), state.connections.len());
            match part {
                Part::Applies if applied.is_some_and(|it| it + 1 == next) => {}
                Part::Applies => events.extend([
                    Event::Recover { rank, coordinator },
                    Event::CoordinatorReads { rank, connection: next },
                ]),
                Part::IsUnreachable | Part::Ends => {
                    events.extend(applied.map(|connection| Event::GiveUp { rank, connection }));
                    events.extend((coordinator == INCUMBENT).then_some(Event::Refuse { rank }));
                }
            }
            if *part == Part::Ends {
                events.push(Event::End { rank });
                events.extend(vec![Event::Observe { rank }; state.monitor.unread() + 1]);
            }
        }
        events
    }

    fn whole_rounds(&self, world: &World, actions: &mut Vec<Vec<Event>>) {
        // Replacements are alike until they propose.
        let unused = world.rounds.iter().map(|it| it.coordinator).max().unwrap_or(INCUMBENT) + 1;
        for coordinator in 0..=self.replacements.min(unused) {
            if let Some(round) = world.rounds.iter().rposition(|it| it.coordinator == coordinator) {
                let mut events = Vec::new();
                for rank in 0..self.size {
                    let Some(connection) = world.application(rank, coordinator) else { continue };
                    let unread = world.ranks[rank].connections[connection].up.unread();
                    events.extend(vec![Event::CoordinatorReads { rank, connection }; unread]);
                }
                events.push(Event::Poll { coordinator, shape: world.proposals[round].1 });
                actions.push(events);
            }
            if world.rounds.len() == self.rounds {
                continue;
            }
            for cast in self.casts(world, coordinator) {
                let applicants =
                    Vec::from_iter((0..self.size).filter(|&it| cast[it] == Part::Applies));
                let events = Self::gather(world, coordinator, &cast);
                let then_poll =
                    |shape| [&events[..], &[Event::Poll { coordinator, shape }]].concat();
                actions.extend(shapes(&applicants).map(then_poll));
            }
        }
    }
}

impl Model for Succession {
    type State = State;
    type Action = Vec<Event>;

    fn init_states(&self) -> Vec<State> {
        vec![State(World::new(self.size, self.role, self.replacements, self.bug), self.grain)]
    }

    fn actions(&self, State(world, _): &State, actions: &mut Vec<Vec<Event>>) {
        let mut events = Vec::new();
        for (rank, state) in world.ranks.iter().enumerate().filter(|(_, it)| !it.has_ended) {
            let readable =
                state.connections.iter().enumerate().filter(|(_, it)| it.down.unread() > 0);
            events.extend(readable.map(|(connection, _)| Event::RankReads { rank, connection }));
        }
        match self.grain {
            Grain::Events { recoveries } => self.single_events(world, recoveries, &mut events),
            Grain::Rounds => self.whole_rounds(world, actions),
        }
        actions.extend(events.into_iter().map(|event| vec![event]));
    }

    fn next_state(&self, state: &State, events: Vec<Event>) -> Option<State> {
        let mut next = state.clone();
        events.into_iter().try_for_each(|event| next.0.handle(event)).map(|()| next)
    }

    fn within_boundary(&self, State(world, _): &State) -> bool {
        world.rounds.len() <= self.rounds
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(ONE_SUCCESSOR, |_, State(world, _): &State| {
                world.successors().count() < 2
            }),
            Property::always(RISING_EPOCHS, |_, State(world, _): &State| {
                world
                    .formed()
                    .all(|one| world.formed().all(|it| it == one || it.epoch != one.epoch))
            }),
            Property::sometimes(TAKEOVER, |_, State(world, _): &State| {
                world.successors().any(|it| it.coordinator != INCUMBENT as u64)
            }),
            Property::sometimes(HALF_GOES_ON, |model: &Self, State(world, _): &State| {
                let has_applied = |it: &&Rank| !it.connections.is_empty();
                let applicants = world.ranks.iter().filter(has_applied).count();
                world.successors().count() == 1 && 2 * applicants <= model.size
            }),
            Property::sometimes(SECOND_TAKEOVER, |_, State(world, _): &State| {
                world.formed().count() > 1 && world.successors().count() == 1
            }),
        ]
    }
}
