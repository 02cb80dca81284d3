"""The bugs to plant, and the checks that must find each."""

from checks import Check, Program, Seeds, Test
from patches import Patch


class Bug:
    def __init__(self, name: str, *parts: Patch | Check) -> None:
        self.name = name
        self.patches = [part for part in parts if isinstance(part, Patch)]
        self.checks = [part for part in parts if not isinstance(part, Patch)]


SEEDS = Seeds()
MODEL = Test("lib", "no_group_of_two_or_three_ranks_has_two_successors")
FRAME_CHECK = Patch(
    "protocol/frame.rs",
    "self.header(payload_bytes)",
    "[header[0], header[1], payload_bytes as u64]",
)
ELECTION = "succession/election.rs"
REPLACEMENTS_QUORUM = "is_majority(applicants.len(), self.size)"

BUGS = [
    Bug("the signature check is skipped", FRAME_CHECK, SEEDS),
    Bug(
        "a stale frame is accepted",
        FRAME_CHECK,
        # One call leaves a frame on the link, for the next to find.
        Patch("algorithms/fold.rs", "round.receive(partner, span)", "()"),
        SEEDS,
    ),
    Bug(
        "the wrong rank is blamed",
        Patch(
            "actors/coordinator/job/mod.rs",
            "Error::blaming(ErrorKind::RankLost, [rank], text)",
            "Error::blaming(ErrorKind::RankLost, [(rank + 1) % self.members.len()], text)",
        ),
        SEEDS,
    ),
    Bug(
        "a silent coordinator is never given up",
        Patch("actors/rank/state.rs", "self.silence += self.heartbeat_period()", "()"),
        SEEDS,
    ),
    Bug(
        "a checksum is not compared",
        Patch(
            "transport/checksum.rs",
            "self.received.clone().finalize() != checksum",
            "false",
        ),
        SEEDS,
    ),
    Bug(
        "a dropped rank may form a group of its own",
        Patch(
            "actors/coordinator/registry/regrouping.rs",
            "past.job != self.latest[&root].job",
            "false",
        ),
        Patch(
            "actors/coordinator/registry/mod.rs",
            "self.has_passed(past.lineage)",
            "false",
        ),
        SEEDS,
    ),
    Bug(
        "a minority may take over",
        Patch(ELECTION, REPLACEMENTS_QUORUM, "true"),
        SEEDS,
        MODEL,
    ),
    Bug(
        "either half may take over",
        Patch(ELECTION, REPLACEMENTS_QUORUM, "2 * applicants.len() >= self.size"),
        SEEDS,
        MODEL,
    ),
    Bug(
        "a refusal is taken as proof of death",
        Patch(ELECTION, "false", "true", after="Observation::Unreachable => "),
        SEEDS,
        MODEL,
    ),
    Bug(
        "a further call of recover forgets the rank's votes",
        Patch(
            "succession/voter.rs",
            "self.abandon()",
            "self.accepted.clear(); self.abandon()",
        ),
        MODEL,
    ),
    Bug(
        "min_ranks lets a minority go on",
        Patch(
            "actors/coordinator/registry/mod.rs",
            "self.terms.founding.is_sole",
            "self.terms.founding.min_ranks.is_some()",
        ),
        SEEDS,
    ),
    Bug(
        "a message on its way counts as a deadlock",
        Patch(
            "actors/coordinator/job/deadlock.rs",
            "Exchange::are_settled(ours, theirs)",
            "true",
        ),
        SEEDS,
    ),
    Bug(
        "a posted receive counts as a wait",
        Patch(
            "engine/p2p/waits.rs",
            "Attention::Background",
            "Attention::Awaited",
            after="None => ",
        ),
        Test("sim", "posted_calls_are_no_waits_however_long_their_ranks_compute"),
        Test("sim", "a_posted_or_awaited_stop_message_does_not_shift_the_blame"),
    ),
    Bug(
        "a wait is timed although its ranks make progress",
        Patch(
            "actors/coordinator/job/mod.rs",
            "self.members[rank].last_progress = now",
            "()",
        ),
        Test("sim", "a_task_may_listen_while_others_finish_calls_of_any_kind"),
    ),
    Bug(
        "a silent control connection is not replaced",
        Patch("net/resumable.rs", "ledger.awaits(sent)", "false", after="outcome && "),
        Test("sim", "an_outage_that_ends_a_second_before_the_timeout_is_only_a_delay"),
        Test("sim", "the_group_may_form_while_a_rank_that_has_applied_is_cut_off"),
    ),
    Bug(
        "a reset control connection is not resumed",
        Patch(
            "net/ledger.rs",
            "Ending::Broken(error)",
            "Ending::Final(error)",
            after="=> return ",
        ),
        Test("sim", "the_connection_to_the_coordinator_may_be_reset_at_any_moment"),
    ),
    Bug(
        "a rank that never gets its welcome counts as alive",
        Patch(
            "actors/coordinator/job/mod.rs",
            "matches!(message, ToCoordinator::Waiting)",
            "false",
        ),
        Test(
            "sim",
            "a_rank_that_never_gets_its_welcome_is_lost_though_its_heartbeats_arrive",
        ),
    ),
    Bug(
        "a message that cannot be decoded fails the group",
        Patch(
            "communicator/messages.rs",
            "into_value(self.run(call)?)",
            "into_value(self.run(call)?).map_err(|it| "
            "self.backend().fail(OwnFault { kind: it.kind(), reason: it.to_string() }))",
        ),
        Test("group", "a_value_that_cannot_be_read_fails_only_its_receive"),
    ),
    Bug(
        "the barrier of the 1,025th rooted call writes to a read-only buffer",
        Patch("algorithms/choice.rs", "Span::sizes(0, 0)", "Span::of(Area::Output, 0)"),
        Program("rust-blocking", "broadcast_run"),
    ),
    Bug(
        "a departure that comes before join returns is forgotten",
        Patch(
            "actors/rank/links.rs",
            "self.forgotten.contains(&id)",
            "self.forgotten.contains(&id) || matches!(input, Input::Departed(_))",
        ),
        SEEDS,
    ),
    Bug(
        "a process exits before its goodbye has been heard",
        Patch("communicator/rank/session.rs", "!threads.is_empty()", "false"),
        SEEDS,
    ),
    Bug(
        "a small send waits for room on the link",
        Patch(
            "engine/p2p/peer/mod.rs",
            "!self.cannot_send && self.outgoing.copy_eager(out)",
            "false",
        ),
        Patch("engine/mod.rs", "self.messages.read_ahead()", "()"),
        SEEDS,
    ),
    Bug(
        "a waiter leaves unfinished calls without a driver",
        Patch(
            "engine/data_plane/caller.rs",
            "was_last && self.0.is_neglected(engine)",
            "false",
        ),
        Test("lib", "a_call_finishes_after_its_waiter_has_given_up"),
    ),
    Bug(
        "a sender never learns that there is room for small messages again",
        Patch("engine/p2p/peer/mod.rs", "self.receive(out) > 0", "false"),
        Test("group", "small_sends_in_one_direction_never_wait_for_their_receives"),
    ),
    Bug(
        "closing a sub-group waits for a rank that is closing another",
        Patch("actors/coordinator/job/mod.rs", "self.release_closers()", "()"),
        SEEDS,
    ),
    Bug(
        "a closing rank waits for a message that will never come",
        Patch("engine/mod.rs", "self.part_from(departure, false)", "()"),
        SEEDS,
    ),
    Bug(
        "survivors are told the wrong count of calls",
        Patch(
            "communicator/rank/regroup.rs",
            "world.stats().calls",
            "world.report().started",
        ),
        SEEDS,
    ),
    Bug(
        "a paused reader of the log stops the heartbeats",
        Patch(
            "runtime/log.rs",
            "Queue::of_this_process().add(lines)",
            "drop(Stream::Err.write_all(lines))",
        ),
        Test(
            "processes",
            "a_paused_reader_of_the_launchers_log_stops_no_job_and_misses_nothing",
        ),
    ),
    Bug(
        "the launcher keeps quiet about lost output",
        Patch("cli/launch/output.rs", "LOSS.get().map(String::as_str)", "None"),
        Test(
            "processes", "a_job_outlasts_a_full_disk_and_the_status_tells_of_the_loss"
        ),
    ),
    Bug(
        "a full non-blocking pipe is an error",
        Patch(
            "runtime/stdio.rs",
            "poll(&mut [PollFd::new(&file, PollFlags::OUT)], None)?",
            "return Err(Errno::AGAIN)",
        ),
        Test("processes", "a_non_blocking_pipe_gets_all_the_output"),
    ),
    Bug(
        "a repeated request takes the hub's memory twice",
        Patch(
            "federated/client/session/mod.rs",
            "channel.held_call == Some(sequence_number)",
            "false",
        ),
        Test(
            "federated",
            "a_repeated_request_takes_memory_once_whenever_its_connection_fails",
        ),
    ),
    Bug(
        "sums are sealed but not masked",
        Patch(
            "federated/privacy/masks.rs", "0..contributors", "0..contributors.min(0)"
        ),
        Test("federated", "a_party_only_those_that_the_call_gives_it"),
    ),
    Bug(
        "every round has the same keys",
        Patch("federated/privacy/keys.rs", "self.rounds += 1", "self.rounds = 1"),
        Test("federated", "is_an_error_in_every_round"),
    ),
    Bug(
        "a party takes the hub's word for a certificate's rank",
        Patch("federated/privacy/agreement.rs", "named != party", "false"),
        Test("federated", "without_that_ranks_certificate"),
    ),
    Bug(
        "the hub starts with an expired certificate",
        Patch("transport/tls/mod.rs", "dates::fault(&chain[0])", "None"),
        Test(
            "federated", "nothing_starts_with_a_certificate_or_a_ca_that_is_out_of_date"
        ),
    ),
    Bug(
        "scheduling is changed under a seccomp filter",
        Patch("runtime/time_slice.rs", "may_be_filtered()", "false", after="if "),
        Test("processes", "a_job_runs_where_changing_resources_is_fatal"),
    ),
    Bug(
        "leaving waits in vain where the send queue cannot be asked for",
        Patch(
            "transport/tcp_options.rs",
            "raw_info(socket)[0].to_ne_bytes()[0] == FIN_WAIT_2",
            "false",
        ),
        Test(
            "processes",
            "leaving_is_prompt_and_loses_nothing_where_the_send_queue_cannot_be_asked_for",
        ),
    ),
]
