//! Whether a process was fully seen from one moment to another. Rules ask this, and never look at gaps themselves.

use super::{GapCause, Interval, Metadata, UnixNanos};

/// Probes that are turned on together, as `--probes` names them.
#[derive(Clone, Copy, Debug)]
pub struct ProbeSet {
    /// Users and recordings know it by this, so it never changes.
    pub name: &'static str,
    pub default: SetDefault,
    /// A process that makes none of its calls while it is on is getting nowhere.
    pub shows_progress: bool,
    pub marks_steps: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetDefault {
    On,
    /// It is on in a capture. An agent runs it only in its windows.
    Sampled,
    /// It fires so often that it must be asked for.
    Off,
}

/// What a rule needs to have seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// Every call of every probe set.
    Everything,
    /// The calls that show whether a process that is under way gets anywhere.
    Progress,
    Steps,
}

#[derive(Clone, Debug)]
struct Unseen {
    time: Interval,
    /// `None` for the time between two recordings.
    cause: Option<GapCause>,
    hides_progress: bool,
    hides_steps: bool,
}

impl Unseen {
    fn hides(&self, topic: Topic) -> bool {
        match topic {
            Topic::Everything => true,
            Topic::Progress => self.hides_progress,
            Topic::Steps => self.hides_steps,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Coverage {
    /// From the first moment at which it had any probes to the last.
    pub probed: Option<Interval>,
    /// The last stretch in which it had probes that show progress.
    last_watch: Option<Interval>,
    unseen: Vec<Unseen>,
    /// By topic, the gaps that hide it: in order, and with those that touch joined.
    gaps: [Vec<Interval>; 3],
}

impl Coverage {
    /// By process.
    pub fn of_all(meta: &Metadata) -> Vec<Self> {
        let set = |name: &str| meta.sets.iter().find(|set| set.name == name);
        let mut all = vec![Self::default(); meta.processes.len()];
        for (coverage, process) in all.iter_mut().zip(&meta.processes) {
            let mut watches = Vec::new();
            for observed in &process.observed {
                let time = Interval::new(observed.from, observed.to);
                coverage.probed = Some(time.widened(coverage.probed));
                if set(&observed.set).is_some_and(|set| set.shows_progress) {
                    watches.push(time);
                }
            }
            watches.sort_unstable();
            for watch in watches {
                coverage.add_watch(watch);
            }
        }
        for gap in &meta.gaps {
            let Some(process) = gap.process else { continue };
            let hides = |test: fn(&ProbeSet) -> bool| gap.set.as_deref().is_none_or(|name| set(name).is_some_and(test));
            // Before its library or it itself was there, a process made no call that matters now.
            let is_at_start = matches!(gap.cause, GapCause::LibraryLoaded | GapCause::ProcessStarted);
            all[process.0 as usize].unseen.push(Unseen {
                time: Interval::new(gap.from, gap.to),
                cause: Some(gap.cause),
                hides_progress: !is_at_start && hides(|set| set.shows_progress),
                hides_steps: hides(|set| set.marks_steps),
            });
        }
        for coverage in &mut all {
            coverage.gaps = [Topic::Everything, Topic::Progress, Topic::Steps]
                .map(|topic| coverage.joined_gaps(|unseen| unseen.hides(topic)));
        }
        all
    }

    fn joined_gaps(&self, is_wanted: impl Fn(&Unseen) -> bool) -> Vec<Interval> {
        let mut gaps: Vec<_> =
            self.unseen.iter().filter(|unseen| is_wanted(unseen)).map(|unseen| unseen.time).collect();
        gaps.sort_unstable();
        gaps.dedup_by(|later, earlier| {
            let joins = earlier.touches(*later);
            if joins {
                earlier.to = earlier.to.max(later.to);
            }
            joins
        });
        gaps
    }

    /// Watches come in order of start.
    fn add_watch(&mut self, watch: Interval) {
        match self.last_watch.replace(watch) {
            Some(last) if last.touches(watch) => self.last_watch = Some(last.widened(Some(watch))),
            Some(last) => {
                let time = Interval::new(last.to, watch.from);
                self.unseen.push(Unseen { time, cause: None, hides_progress: true, hides_steps: true });
            }
            None => {}
        }
    }

    /// The gaps that hide the topic, in order.
    pub fn gaps(&self, topic: Topic) -> impl Iterator<Item = Interval> {
        self.gaps[topic as usize].iter().copied()
    }

    /// Whether no gap in this time hides the topic.
    pub fn is_whole(&self, topic: Topic, time: Interval) -> bool {
        let gaps = &self.gaps[topic as usize];
        gaps.get(gaps.partition_point(|gap| gap.to < time.from)).is_none_or(|next| !next.touches(time))
    }

    pub fn has_no_gap(&self) -> bool {
        self.unseen.is_empty()
    }

    /// One pause is on record once for each probe set, and an agent ships it in pieces. It counts as one gap.
    pub fn gaps_with(&self, cause: GapCause) -> usize {
        self.joined_gaps(|unseen| unseen.cause == Some(cause)).len()
    }

    /// The end of the last gap that hides the topic.
    pub fn last_gap(&self, topic: Topic) -> Option<UnixNanos> {
        self.gaps[topic as usize].last().map(|gap| gap.to)
    }

    /// The stretch at its end in which every sign of progress is on record. It may be empty.
    pub fn watched_at_end(&self) -> Option<Interval> {
        let watch = self.last_watch?;
        Some(Interval::new(watch.from.max(self.last_gap(Topic::Progress).unwrap_or(watch.from)), watch.to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_one_pause_count_as_one_gap() {
        let pause = |(from, to)| Unseen {
            time: Interval::new(UnixNanos(from), UnixNanos(to)),
            cause: Some(GapCause::Paused),
            hides_progress: true,
            hides_steps: true,
        };
        let coverage =
            Coverage { unseen: [(0, 10), (1, 10), (10, 20), (50, 60)].map(pause).into(), ..Coverage::default() };
        assert_eq!(coverage.gaps_with(GapCause::Paused), 2);
        assert_eq!(coverage.gaps_with(GapCause::Lost), 0);
    }
}
