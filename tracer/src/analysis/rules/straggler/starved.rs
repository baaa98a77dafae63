//! A loader whose workers deliver their batches together starves its rank in some steps only. In the others the host fills
//! its queue again and waits as its peers do, so the totals do not show that its device ran out of work. Single steps do.

use super::{MIN_DOMINANCE, MIN_TIMES};
use crate::analysis::facts::steps::Step;

/// The share of its time that a peer loses, if its steps are long just when this rank has waited for data, and by half to
/// all of that wait. While the rank's device still has work, such a wait leaves no mark on them.
///
/// `excess` is the share of its time by which the rank is busier than the peer.
pub fn cost_to_peer(own: &[Step], excess: f64, peer: &[Step]) -> Option<f64> {
    let mean_wait = own.iter().map(|step| step.mean(step.data_wait)).sum::<f64>() / own.len() as f64;
    let starved: Vec<_> = own.iter().filter(|step| step.count == 1 && step.data_wait as f64 > mean_wait).collect();
    let waited: f64 = starved.iter().map(|step| step.data_wait as f64).sum();
    let starved_share = waited / own.iter().map(|step| step.length as f64).sum::<f64>();
    // If much else makes it busier, the steps in between are slowed too, and are no measure of a healthy one.
    if starved_share < MIN_DOMINANCE * (excess - starved_share) {
        return None;
    }
    let batch_arrivals: Vec<_> = starved.iter().map(|step| step.start().plus(step.data_wait)).collect();

    let mut with_arrival = Vec::new();
    let mut without = Vec::new();
    for step in peer.iter().filter(|step| keeps_pace_with_device(step)) {
        let next = batch_arrivals.partition_point(|&arrival| arrival <= step.start());
        if batch_arrivals.get(next).is_some_and(|&arrival| arrival <= step.end) {
            with_arrival.push(step.length);
        } else {
            without.push(step.length);
        }
    }
    if with_arrival.len().min(without.len()) < MIN_TIMES as usize {
        return None;
    }
    // A long step takes in any moment more often than a short one does, so the means would differ by chance alone.
    with_arrival.sort_unstable();
    without.sort_unstable();
    let lengthening = with_arrival[with_arrival.len() / 4].saturating_sub(without[without.len() * 3 / 4]);
    let share_of_wait = lengthening as f64 / (waited / starved.len() as f64);
    (0.5..=1.0).contains(&share_of_wait).then_some(share_of_wait * starved_share)
}

/// Only then does the host's step last as long as the device's. One that does not wait is shorter, and one that waits for
/// the device to finish takes in the work of the steps before it.
fn keeps_pace_with_device(step: &Step) -> bool {
    step.count == 1 && step.drains == 0 && step.synchronization > step.length / 2
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::UnixNanos;

    /// A step, by what its host does for so many milliseconds. Enqueueing takes 5 more.
    #[derive(Clone, Copy)]
    enum Host {
        WaitsForData(u64),
        IsBlocked(u64),
        Synchronises(u64),
        RunsAhead,
    }
    use Host::*;

    fn steps(pattern: &[Host]) -> Vec<Step> {
        const MILLI: u64 = 1_000_000;
        let mut end = UnixNanos(0);
        let mut steps = Vec::new();
        for &host in pattern.iter().cycle().take(60) {
            let mut step = Step { count: 1, ..Step::default() };
            match host {
                WaitsForData(millis) => step.data_wait = millis * MILLI,
                IsBlocked(millis) | Synchronises(millis) => step.synchronization = millis * MILLI,
                RunsAhead => {}
            }
            step.drains = u64::from(matches!(host, Synchronises(_)));
            step.length = step.data_wait + step.synchronization + 5 * MILLI;
            end = end.plus(step.length);
            steps.push(Step { end, ..step });
        }
        steps
    }

    #[test]
    fn a_wait_for_data_costs_what_the_same_steps_of_a_peer_are_longer_by() {
        let own = steps(&[WaitsForData(305), IsBlocked(85)]);
        let peer = steps(&[IsBlocked(305), IsBlocked(85)]);
        // Of every 400 ms, the peer needs twice 90.
        let cost = cost_to_peer(&own, 0.75, &peer).unwrap();
        assert!((cost - 0.55).abs() < 1e-9, "{cost}");
        assert_eq!(cost_to_peer(&own, 1.0, &peer), None, "it is slow in every step besides");
    }

    #[test]
    fn a_brief_wait_in_the_steps_between_is_not_taken_for_starving() {
        let own = steps(&[WaitsForData(295), WaitsForData(95)]);
        let cost = cost_to_peer(&own, 0.8, &steps(&[IsBlocked(305), IsBlocked(85)])).unwrap();
        assert!((cost - 0.55).abs() < 1e-9, "{cost}");
    }

    #[test]
    fn a_peer_whose_steps_have_other_causes_shows_no_cost() {
        let own = steps(&[WaitsForData(305), IsBlocked(85)]);
        let peers: [(&str, &[Host]); 5] = [
            ("keeps an even pace", &[IsBlocked(195)]),
            ("waits for data too", &[WaitsForData(305), IsBlocked(85)]),
            ("is uneven at other times", &[325, 85, 85, 285, 305].map(IsBlocked)),
            ("reads its loss in every other step", &[Synchronises(305), IsBlocked(85)]),
            ("is not held back in between", &[IsBlocked(305), RunsAhead]),
        ];
        for (name, peer) in peers {
            assert_eq!(cost_to_peer(&own, 0.75, &steps(peer)), None, "{name}");
        }
    }

    #[test]
    fn a_short_wait_does_not_explain_a_long_step() {
        let own = steps(&[WaitsForData(50), IsBlocked(250), IsBlocked(85)]);
        assert_eq!(cost_to_peer(&own, 0.1, &steps(&[IsBlocked(305), IsBlocked(85)])), None);
    }
}
