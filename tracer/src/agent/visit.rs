//! Two looks at a job, which do not hold up the agent.

use std::time::{Duration, Instant};

use super::judge::Due;
use crate::recording::{Record, Sink};
use crate::session::Session;
use crate::session::looks::{self, Looks};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub struct Visit {
    job: Due,
    looks: Looks,
    began: Instant,
    first_done: Option<Instant>,
    has_asked_again: bool,
    /// The processes that only this visit has put on record.
    helpers: Vec<u32>,
}

impl Visit {
    pub fn start(job: Due, session: &mut Session<impl Sink + 'static>) -> Self {
        let began = Instant::now();
        let mut visit =
            Self { job, looks: Looks::default(), began, first_done: None, has_asked_again: false, helpers: Vec::new() };
        visit.ask(session);
        visit
    }

    fn ask(&mut self, session: &mut Session<impl Sink + 'static>) {
        self.helpers.extend(session.look_at_trees(&mut self.looks, &self.job.pids));
    }

    /// Records the looks that are ready, and asks for the next when it is time.
    pub fn is_done(&mut self, session: &mut Session<impl Sink + 'static>) -> bool {
        session.record_all(self.looks.ready());
        let is_late = self.began.elapsed() > looks::PATIENCE;
        if !self.looks.is_idle() && !is_late {
            return false;
        }
        if self.has_asked_again || is_late {
            session.record_all(self.looks.give_up());
            return true;
        }
        if self.first_done.get_or_insert_with(Instant::now).elapsed() >= BETWEEN_LOOKS {
            self.has_asked_again = true;
            self.ask(session);
        }
        false
    }

    pub fn finish(self, session: &Session<impl Sink + 'static>) -> Due {
        for process in self.helpers {
            session.record(Record::Forget { process });
        }
        self.job
    }
}
