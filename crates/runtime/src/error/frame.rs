//! One call in a backtrace.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One call in a backtrace. An inlined call has a frame of its own, at its caller's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frame {
    /// The return address.
    pub address: usize,
    /// `None` if the program has no symbol for it.
    pub function: Option<String>,
    /// `None` without debug information.
    pub file: Option<String>,
    /// `None` without debug information.
    pub line: Option<u32>,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.function {
            Some(function) => f.write_str(function)?,
            None => write!(f, "{:#x}", self.address)?,
        }
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, " at {file}:{line}"),
            _ => Ok(()),
        }
    }
}
