//! RPC methods that are blocking functions over serde types.

use std::fmt;
use std::sync::Arc;

use rmi_block::block::{self, ErrorKind};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::MethodResult;
use super::hooks::{Fault, Reply};
use crate::sys;

pub(super) const NO_SUCH_METHOD: i32 = -32601;
pub(super) const INVALID_PARAMS: i32 = -32602;
pub(super) const INTERNAL_ERROR: i32 = -32603;

/// It takes the parameters' JSON.
type Handler = dyn Fn(&[u8]) -> Reply + Send + Sync;

#[derive(Clone)]
pub(crate) struct Method {
    pub(super) name: String,
    /// When SPDK allows it.
    pub(super) state: u32,
    pub(super) handler: Arc<Handler>,
}

impl Method {
    pub(crate) fn new<P: DeserializeOwned, R: Serialize>(
        name: impl Into<String>,
        handler: impl Fn(P) -> MethodResult<R> + Send + Sync + 'static,
    ) -> Self {
        let handler = move |json: &[u8]| {
            let params = match json {
                b"" => parse(json!({})),
                _ => serde_json::from_slice(json)
                    .map_err(Invalid::because)
                    .and_then(parse),
            };
            let params = params.map_err(|Invalid(message)| Fault::new(INVALID_PARAMS, message))?;
            let result = handler(params).and_then(|result| Ok(serde_json::to_string(&result)?));
            let result = result.map_err(|error| Fault::new(code_of(&*error), error))?;
            Ok(if result == "null" {
                "true".to_owned()
            } else {
                result
            })
        };
        Self {
            name: name.into(),
            state: sys::SPDK_RPC_RUNTIME,
            handler: Arc::new(handler),
        }
    }

    /// Allows it only before the subsystems start.
    pub(super) fn at_the_start(mut self) -> Self {
        self.state = sys::SPDK_RPC_STARTUP;
        self
    }

    pub(super) fn at_any_time(mut self) -> Self {
        self.state = sys::SPDK_RPC_STARTUP | sys::SPDK_RPC_RUNTIME;
        self
    }
}

/// A fault in the parameters that their types do not show.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Invalid(pub(super) String);

impl Invalid {
    pub(super) fn because(cause: impl fmt::Display) -> Self {
        Self(format!("invalid parameters: {cause}"))
    }
}

/// No parameters will do for `()`, and for a struct whose fields are all optional.
pub(super) fn parse<P: DeserializeOwned>(params: Value) -> Result<P, Invalid> {
    if params == json!({})
        && let Ok(none) = P::deserialize(Value::Null)
    {
        return Ok(none);
    }
    serde_path_to_error::deserialize(params).map_err(|error| match error.to_string() {
        text if text.ends_with("expected unit") => Invalid::because("this takes none"),
        text => Invalid::because(text),
    })
}

/// SPDK's methods answer with a negated `errno`, where there is one.
pub(super) fn code_of(error: &(dyn std::error::Error + 'static)) -> i32 {
    if error.is::<Invalid>() {
        return INVALID_PARAMS;
    }
    match error.downcast_ref().map(block::Error::kind) {
        Some(ErrorKind::Offline) => -libc::ENODEV,
        Some(ErrorKind::InvalidInput | ErrorKind::OutOfRange) => -libc::EINVAL,
        Some(ErrorKind::Busy) => -libc::EBUSY,
        Some(ErrorKind::NoSpace) => -libc::ENOSPC,
        _ => {
            let errno = error.downcast_ref().and_then(std::io::Error::raw_os_error);
            errno.map_or(INTERNAL_ERROR, |errno| -errno)
        }
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
