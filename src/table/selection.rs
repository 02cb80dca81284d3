//! Finds columns by name, and gives each column the role that the options ask for.

use std::collections::BTreeSet;

use super::fault::{Problem, quoted};
use super::layout::{Format, Layout};
use super::{MAX_COLUMNS, Options, cell};
use crate::error::printable;

const LIBSVM_LABEL: &str = "label";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Feature,
    Weight,
    Label,
    Unused,
}

/// The options' names, resolved to slots.
#[derive(Debug)]
pub(super) struct Selection {
    /// `None` for LIBSVM, whose columns are named by index and become known only as the file is read.
    header: Option<Vec<String>>,
    pub weight: Option<usize>,
    pub label: Option<usize>,
    only: Option<BTreeSet<usize>>,
    ignored: BTreeSet<usize>,
    pub categorical: BTreeSet<usize>,
}

impl Selection {
    /// With `partial`, other ranks have other columns, so a name need not be in this file. The
    /// second value returned lists the names that this file lacks.
    pub fn new(
        layout: &Layout,
        options: &Options,
        partial: bool,
    ) -> Result<(Self, Vec<String>), Problem> {
        let header = match &layout.format {
            Format::Delimited { names, .. } => Some(names.clone()),
            Format::Libsvm => None,
        };
        let mut unknown = Vec::new();
        let mut slots = |names: &mut dyn Iterator<Item = &str>, optional: bool| {
            let mut slots = BTreeSet::new();
            for name in names {
                match &find(header.as_deref(), name)[..] {
                    [] if optional => unknown.push(name.to_owned()),
                    [] => return Err(no_such_column(layout, header.as_deref(), name)),
                    found => slots.extend(found),
                }
            }
            Ok(slots)
        };
        let mut one_slot = |name: Option<&str>, optional: bool| {
            let mut found = slots(&mut name.into_iter(), optional)?;
            match name.filter(|_| found.len() > 1) {
                Some(name) => Err(format!("{}: several columns are {}", layout.name, quoted(name))),
                None => Ok(found.pop_first()),
            }
        };
        let weight = one_slot(options.weight.as_deref(), false)?;
        let label = one_slot(options.label.as_deref(), partial)?;
        let mut listed = |lists: &[String]| {
            let names = lists.iter().flat_map(|list| {
                let is_one_name = !find(header.as_deref(), list).is_empty();
                list.split(move |c| c == ',' && !is_one_name)
            });
            slots(&mut { names }, partial)
        };
        let only = Some(listed(&options.columns)?).filter(|_| !options.columns.is_empty());
        let ignored = listed(&options.ignore)?;
        let categorical = listed(&options.categorical)?;
        if weight.is_some_and(|slot| label == Some(slot) || categorical.contains(&slot)) {
            return Err("the weight column cannot also be the label or categorical".to_owned());
        }
        Ok((Self { header, weight, label, only, ignored, categorical }, unknown))
    }

    pub fn role(&self, slot: usize) -> Role {
        if self.weight == Some(slot) {
            Role::Weight
        } else if self.label == Some(slot) {
            Role::Label
        } else if self.ignored.contains(&slot)
            || self.only.as_ref().is_some_and(|only| !only.contains(&slot))
        {
            Role::Unused
        } else {
            Role::Feature
        }
    }

    pub fn name(&self, slot: usize) -> String {
        match (&self.header, slot) {
            (Some(names), _) => names[slot].clone(),
            (None, 0) => LIBSVM_LABEL.to_owned(),
            (None, _) => (slot - 1).to_string(),
        }
    }

    pub fn is_libsvm(&self) -> bool {
        self.header.is_none()
    }

    /// The slots that exist even if there is no row.
    pub fn least_slots(&self) -> usize {
        self.header.as_ref().map_or(1, Vec::len)
    }

    /// LIBSVM counts from 1, unless a file uses index 0.
    pub fn exists_only_if_filled(&self, slot: usize) -> bool {
        self.is_libsvm() && slot == 1
    }
}

/// The slots whose name is exactly `name`. If there are none, it gives the slots that match loosely.
fn find(header: Option<&[String]>, name: &str) -> Vec<usize> {
    let Some(names) = header else {
        let index = name.parse::<usize>().ok().filter(|&index| index < MAX_COLUMNS);
        return Vec::from_iter((name == LIBSVM_LABEL).then_some(0).or(index.map(|i| i + 1)));
    };
    let matching = |matches: &dyn Fn(&str) -> bool| -> Vec<usize> {
        (0..names.len()).filter(|&slot| matches(&names[slot])).collect()
    };
    // Messages show a line break in a name as `\n`, and users copy names from messages.
    let exact = matching(&|candidate| candidate == name || printable(candidate) == name);
    let loose = cell::folded(name.trim());
    if exact.is_empty() { matching(&|candidate| cell::folded(candidate) == loose) } else { exact }
}

fn no_such_column(layout: &Layout, header: Option<&[String]>, name: &str) -> Problem {
    const SHOWN: usize = 20;
    let known = match header {
        Some(names) => {
            let shown: Vec<String> = names.iter().take(SHOWN).map(|name| quoted(name)).collect();
            shown.join(", ") + if names.len() > SHOWN { " and more" } else { "" }
        }
        None => format!("{LIBSVM_LABEL} and the indices"),
    };
    format!("{}: there is no column {}; there are {known}", layout.name, quoted(name))
}

/// Checks that two files can be parts of one table.
pub(super) fn check_same_columns(first: &Layout, other: &Layout) -> Result<(), Problem> {
    let difference = match (&first.format, &other.format) {
        (Format::Libsvm, Format::Libsvm) => return Ok(()),
        (Format::Delimited { names: ours, .. }, Format::Delimited { names: theirs, .. }) => {
            match ours.iter().zip(theirs).enumerate().find(|(_, (a, b))| a != b) {
                Some((slot, (a, b))) => {
                    format!("column {} is {}, not {}", slot + 1, quoted(b), quoted(a))
                }
                None if ours.len() == theirs.len() => return Ok(()),
                None => format!("there are {} columns, not {}", theirs.len(), ours.len()),
            }
        }
        (Format::Libsvm, _) => "the format is CSV, not LIBSVM".to_owned(),
        (_, Format::Libsvm) => "the format is LIBSVM, not CSV".to_owned(),
    };
    Err(format!("{}: {difference} as in {}", other.name, first.name))
}
