//! What `--cores` means.

use rmi::{Runtime, RuntimeBuilder};
use rmi_values::Cores;

use crate::Failure;

/// A runtime on these CPUs, or on all that are allowed.
pub fn runtime_on(cores: Option<&Cores>) -> RuntimeBuilder {
    match cores {
        Some(Cores(cores)) => Runtime::builder().cores(cores.iter().copied()),
        None => Runtime::builder(),
    }
}

/// The CPUs that such a runtime would take, with its errors.
pub fn checked(cores: Option<&Cores>) -> Result<Vec<usize>, Failure> {
    let runtime = runtime_on(cores).max_threads(1).build()?;
    Ok(runtime.handle().cores().to_vec())
}
