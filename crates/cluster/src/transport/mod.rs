//! The TCP connections between the driver and its workers. Nothing here knows of Ray.

pub mod driver_link;
pub mod heartbeat;
pub mod relay;
pub mod wire;
pub mod worker_link;
