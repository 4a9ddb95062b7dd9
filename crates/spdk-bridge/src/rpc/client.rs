//! Calling a method from inside the process. SPDK takes calls only from a socket.

use std::io::{self, BufRead, BufReader, Write};

use rmi_io::net::UnixStream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::hooks::{Call, Fault, Reply};
use super::methods::{INTERNAL_ERROR, INVALID_PARAMS, NO_SUCH_METHOD};
use super::sockets::{Route, Visit};
use crate::Error;
use crate::log::Mark;

#[derive(Deserialize)]
struct Response {
    #[serde(default)]
    result: Value,
    error: Option<Fault>,
}

pub(crate) fn no_such_method(method: &str) -> String {
    let module = Vec::from_iter(method.split('_').take(2)).join("_");
    format!(
        "there is no method `{method}`; check its spelling, and that SPDK was built with its module (`{module}`)"
    )
}

/// Where SPDK cannot decode the parameters, it only names its decoder, in the reply or in its log.
fn explain(code: i32, message: String, mark: &Mark) -> String {
    const DECODER: &str = "spdk_json_decode_object";
    const CAUSE: &str = "a parameter is unknown, missing or of the wrong type";
    match mark.explain(&message) {
        _ if message.contains(DECODER) => CAUSE.to_owned(),
        text if code == INVALID_PARAMS && text.contains(DECODER) => mark.explain(CAUSE),
        text => text,
    }
}

/// Calls any method, as `rpc.py` would. For no parameters, give `&()`. Parks.
///
/// ```no_run
/// # use rmi_spdk as spdk;
/// let params = serde_json::json!({ "num_blocks": 16384, "block_size": 4096 });
/// let name: String = spdk::rpc::call("bdev_malloc_create", &params)?;
/// # Ok::<(), spdk::Error>(())
/// ```
///
/// # Errors
/// The method's, with whatever SPDK has logged as an error meanwhile.
pub fn call<R: DeserializeOwned>(method: &str, params: &impl Serialize) -> Result<R, Error> {
    let (visit, mark) = (Visit::begin(Route::Inside)?, Mark::now());
    let failed = |code: i32, message| Error::Rpc {
        method: method.to_owned(),
        code: code.into(),
        message,
    };
    let params =
        serde_json::to_value(params).map_err(|error| failed(INTERNAL_ERROR, error.to_string()))?;
    match Call::new(method.to_owned(), params, visit).run() {
        Err(Fault { code, .. }) if code == NO_SUCH_METHOD => {
            Err(failed(code, no_such_method(method)))
        }
        Err(Fault { code, message }) => Err(failed(code, explain(code, message, &mark))),
        Ok(result) => serde_json::from_str(&result).map_err(|error| {
            let message = format!("its result is not what was expected: {error}");
            failed(INTERNAL_ERROR, message)
        }),
    }
}

/// Hands a call to SPDK, and parks until the reply. `params` is JSON, and `on_sent` is called once
/// no later call can overtake this one.
pub(super) fn exchange(visit: &Visit, method: &str, params: &str, on_sent: impl FnOnce()) -> Reply {
    const OPENING: &str = r#"{"jsonrpc":"2.0","id":1,"#;
    let exchange = || -> io::Result<Reply> {
        let method = Value::from(method);
        let request = format!(r#"{OPENING}"method":{method},"params":{params}}}"#);
        let mut socket = UnixStream::connect(&visit.socket)?;
        socket.write_all(request.as_bytes())?;
        on_sent();
        let mut line = String::new();
        BufReader::new(socket).read_line(&mut line)?;
        // A result may be long, and keeps the order of its keys if it is passed on as it is.
        let rest = line.strip_prefix(OPENING);
        if let Some(result) =
            rest.and_then(|it| it.strip_prefix(r#""result":"#)?.strip_suffix("}\n"))
        {
            return Ok(Ok(result.to_owned()));
        }
        let Response { result, error } = serde_json::from_str(&line)?;
        Ok(error.map_or_else(|| Ok(result.to_string()), Err))
    };
    exchange().unwrap_or_else(|error| Err(Fault::new(INTERNAL_ERROR, error)))
}
