//! The native state behind a Python communicator. Its Python methods are in [`crate::methods`].

use std::sync::Arc;

use allhands::binding::{self, ForeignLine};
use allhands::{Communicator, ErrorKind};
use pyo3::prelude::*;

use crate::call::Call;
use crate::caller;
use crate::errors::exception;
use crate::fork_guard::ForkGuard;
use crate::reported_failure::ReportedFailure;

#[pyclass(frozen, weakref, module = "allhands._native")]
pub struct Handle {
    pub member: Arc<Member>,
    /// The source line that errors show for its calls. With `None`, each call finds its own line.
    pub line: Option<&'static ForeignLine>,
}

/// A rank's place in one group.
pub struct Member {
    pub comm: ForkGuard<Communicator>,
    /// `None` unless the group is federated.
    pub federated_min_rows: Option<usize>,
    /// The rank in the group that was joined. Errors name ranks by that numbering.
    pub world_rank: usize,
    /// Shared with the sub-groups, since a failure of this group fails them too.
    reported: Arc<ReportedFailure>,
}

impl Handle {
    pub fn of_world(comm: Communicator) -> Self {
        Self::new(comm.rank(), comm, Arc::default())
    }

    pub fn of_sub_group(&self, comm: &Communicator) -> Self {
        Self::new(self.member.world_rank, comm.clone(), self.member.reported.clone())
    }

    fn new(world_rank: usize, comm: Communicator, reported: Arc<ReportedFailure>) -> Self {
        let federated_min_rows = binding::federated_min_rows(&comm);
        let member =
            Member { comm: ForkGuard::new(comm), federated_min_rows, world_rank, reported };
        Self { member: Arc::new(member), line: None }
    }

    #[inline(always)]
    pub fn comm(&self, py: Python<'_>) -> PyResult<Communicator> {
        self.member.comm.get(py)?.ok_or_else(|| {
            let rank = self.member.world_rank;
            exception(py, ErrorKind::RankLeft, &format!("rank {rank} has left this group"), &[rank])
        })
    }

    /// As [`comm`](Self::comm), for a thread that is not attached to Python.
    pub fn comm_if_usable(&self) -> Option<Communicator> {
        self.member.comm.get_if_ours()
    }

    pub fn reported(&self) -> &ReportedFailure {
        &self.member.reported
    }

    #[inline(always)]
    pub fn call<'a>(&'a self, py: Python<'a>, name: &'a str) -> PyResult<Call<'a>> {
        self.call_at(py, name, self.line.unwrap_or_else(|| caller::line(py)))
    }

    #[inline(always)]
    pub fn call_at<'a>(
        &'a self,
        py: Python<'a>,
        name: &'a str,
        line: &'static ForeignLine,
    ) -> PyResult<Call<'a>> {
        let (comm, world_rank, reported) =
            (self.comm(py)?, self.member.world_rank, self.reported());
        Ok(Call { py, name, line, comm: binding::called_from(comm, line), world_rank, reported })
    }

    pub fn abort_group(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        if let Some(comm) = self.member.comm.get(py)? {
            self.reported().note_own_fault();
            py.detach(move || comm.abort(reason));
        }
        Ok(())
    }
}
