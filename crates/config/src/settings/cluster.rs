use serde_json::{Map, Value};

settings! {
    pub struct Deadlines {
        /// Seconds for each stage of starting the workers: joining Ray, placing them, and their
        /// rendezvous.
        start_s: f64 = 300.0 => Positive,
        /// A worker is lost after this many seconds without a heartbeat.
        heartbeat_s: f64 = 30.0 => Positive,
        /// A worker is hung after this many seconds of a request without progress.
        stall_s: f64 = 600.0 => Positive,
    }

    pub struct RaySettings {
        ray_init: RayInitSettings,
    }

    pub struct RayInitSettings {
        /// The cluster to join, as `HOST:PORT` or `auto`. It wins over `RAY_ADDRESS`, and `local` joins none.
        address: Option<String>,
        /// Ray's runtime environment for the workers, such as `env_vars`.
        runtime_env: Map<String, Value>,
    }
}
