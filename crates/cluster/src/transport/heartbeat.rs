//! What a heartbeat reports, and when heartbeats show that the work has stalled.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Heartbeat {
    pub activity: Activity,
    /// The time since the worker's last reply, kernel, collective, I/O or growth in memory.
    pub stalled_for: Duration,
    /// The number of collectives that the worker has started.
    pub collectives: u64,
    pub memory: Memory,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Activity {
    Computing,
    /// In a collective, so perhaps waiting for another worker.
    InCollective,
    #[default]
    Idle,
}

/// A worker's memory, in bytes.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Memory {
    pub resident: u64,
    pub peak: u64,
    pub free_on_host: u64,
    pub on_gpu: Option<u64>,
}

/// The rank that holds up the work, if it has made no progress for `limit`.
///
/// A worker may wait in a collective for any time, as long as another makes progress.
pub fn stalled(workers: &[Heartbeat], limit: Duration) -> Option<usize> {
    let is_still = |heartbeat: &Heartbeat| heartbeat.stalled_for > limit;
    let are_all_still = workers.iter().all(is_still);
    let suspects = workers.iter().enumerate().filter(|(_, heartbeat)| match heartbeat.activity {
        Activity::Computing => is_still(heartbeat),
        Activity::InCollective => are_all_still,
        Activity::Idle => false,
    });
    // On GPUs a worker that waits for a peer looks busy. The culprit has started the fewest
    // collectives.
    suspects
        .min_by_key(|(_, heartbeat)| (heartbeat.activity, heartbeat.collectives))
        .map(|(rank, _)| rank)
}

#[cfg(test)]
mod tests {
    use super::Activity::*;
    use super::*;

    fn blamed(workers: &[(Activity, u64, u64)]) -> Option<usize> {
        let workers = workers.iter().map(|&(activity, still_s, collectives)| Heartbeat {
            activity,
            stalled_for: Duration::from_secs(still_s),
            collectives,
            ..Heartbeat::default()
        });
        stalled(&Vec::from_iter(workers), Duration::from_secs(10))
    }

    #[test]
    fn waiting_for_a_slow_peer_or_for_the_driver_is_no_stall() {
        assert_eq!(blamed(&[(InCollective, 99, 5), (Computing, 1, 4)]), None);
        assert_eq!(blamed(&[(Idle, 99, 5), (Idle, 99, 5)]), None);
    }

    #[test]
    fn a_side_that_is_idle_or_awaits_the_others_weights_is_no_stall() {
        assert_eq!(blamed(&[(Idle, 99, 50), (Computing, 1, 0)]), None);
        assert_eq!(blamed(&[(Computing, 1, 50), (InCollective, 99, 0)]), None);
        assert_eq!(blamed(&[(Computing, 11, 50), (InCollective, 99, 0)]), Some(0));
    }

    #[test]
    fn the_worker_that_others_wait_for_is_blamed() {
        assert_eq!(blamed(&[(InCollective, 12, 5), (Computing, 11, 4)]), Some(1));
        assert_eq!(blamed(&[(Computing, 0, 5), (Computing, 11, 5)]), Some(1));
        assert_eq!(blamed(&[(Computing, 11, 5), (Computing, 11, 4)]), Some(1));
        assert_eq!(blamed(&[(Idle, 11, 4), (InCollective, 11, 5)]), Some(1));
    }
}
