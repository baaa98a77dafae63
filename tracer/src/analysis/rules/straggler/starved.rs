//! A loader whose workers deliver their batches together starves its rank in some steps only. In the others the host fills
//! its queue again and waits as its peers do, so the totals do not show that its device ran out of work. Single steps do.

use super::{MIN_DOMINANCE, MIN_TIMES};
use crate::analysis::facts::steps::Step;

/// The share of its time that a peer loses, if its steps are long just when this rank has waited for data, and by at least
/// half of that wait. While the rank's device still has work, such a wait leaves no mark on them.
///
/// `excess` is the share of its time by which the rank is busier than the peer.
pub fn cost_to_peer(own: &[Step], excess: f64, peer: &[Step]) -> Option<f64> {
    let starved: Vec<_> = own.iter().filter(|step| step.count == 1 && step.data_wait > step.length / 2).collect();
    let waited: f64 = starved.iter().map(|step| step.data_wait as f64).sum();
    let starved_share = waited / own.iter().map(|step| step.length as f64).sum::<f64>();
    // If much else makes it busier, the steps in between are slowed too, and are no measure of a healthy one.
    if starved_share < MIN_DOMINANCE * (excess - starved_share) {
        return None;
    }
    let batch_arrivals: Vec<_> = starved.iter().map(|step| step.start().plus(step.data_wait)).collect();

    let mut with_arrival = Vec::new();
    let mut without = Vec::new();
    for step in peer.iter().filter(|step| step.count == 1) {
        let next = batch_arrivals.partition_point(|&arrival| arrival <= step.start());
        let length = step.length.saturating_sub(step.data_wait) as f64;
        if batch_arrivals.get(next).is_some_and(|&arrival| arrival <= step.end) {
            with_arrival.push(length);
        } else {
            without.push(length);
        }
    }
    if with_arrival.len().min(without.len()) < MIN_TIMES as usize {
        return None;
    }
    // A long step takes in any moment more often than a short one does, so the means would differ by chance alone.
    with_arrival.sort_by(f64::total_cmp);
    without.sort_by(f64::total_cmp);
    let gap_between_quartiles = with_arrival[with_arrival.len() / 4] - without[without.len() * 3 / 4];
    let mean_wait = waited / starved.len() as f64;
    if gap_between_quartiles < mean_wait / 2.0 {
        return None;
    }
    let steps = (with_arrival.len() + without.len()) as f64;
    let usual_step = without.iter().sum::<f64>() / without.len() as f64;
    let time: f64 = with_arrival.iter().chain(&without).sum();
    Some((1.0 - steps * usual_step / time).min(starved_share))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::UnixNanos;

    /// Sixty steps that go round these lengths and waits for data, in milliseconds.
    fn steps(pattern: &[(u64, u64)]) -> Vec<Step> {
        let mut end = UnixNanos(0);
        let mut steps = Vec::new();
        for (length, data_wait) in pattern.iter().cycle().take(60) {
            let length = length * 1_000_000;
            end = end.plus(length);
            steps.push(Step { count: 1, end, length, data_wait: data_wait * 1_000_000, ..Step::default() });
        }
        steps
    }

    #[test]
    fn a_wait_for_data_counts_only_if_the_same_steps_of_a_peer_are_longer_by_it() {
        let own = steps(&[(310, 275), (90, 1)]);
        // Of every 400 ms, the peer needs twice 90.
        let cost = cost_to_peer(&own, 0.7, &steps(&[(310, 0), (90, 0)])).unwrap();
        assert!((cost - 0.55).abs() < 1e-9, "{cost}");

        let keeps_an_even_pace = steps(&[(200, 1)]);
        assert_eq!(cost_to_peer(&own, 0.7, &keeps_an_even_pace), None);
        let waits_for_data_too = steps(&[(310, 275), (90, 1)]);
        assert_eq!(cost_to_peer(&own, 0.7, &waits_for_data_too), None);
        let is_uneven_at_other_times = steps(&[(330, 1), (90, 1), (90, 1), (290, 1), (310, 1)]);
        assert_eq!(cost_to_peer(&own, 0.7, &is_uneven_at_other_times), None);
        let uneven = steps(&[(310, 1), (90, 1)]);
        assert_eq!(cost_to_peer(&uneven, 0.7, &uneven), None, "it does not wait for data");
        assert_eq!(cost_to_peer(&own, 0.95, &uneven), None, "it is slow in every step besides");
    }
}
