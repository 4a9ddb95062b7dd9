//! Calling a method from inside the process. SPDK takes calls only from a socket.

use std::io::{self, BufReader, Write};

use rmi_io::net::UnixStream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::methods::{INTERNAL_ERROR, INVALID_PARAMS, NO_SUCH_METHOD};
use super::sockets::Visit;
use crate::Error;
use crate::log::Mark;

#[derive(Deserialize)]
struct Response {
    #[serde(default)]
    result: Value,
    error: Option<Fault>,
}

#[derive(Deserialize)]
struct Fault {
    code: i64,
    message: String,
}

pub(crate) fn no_such_method(method: &str) -> String {
    let module = Vec::from_iter(method.split('_').take(2)).join("_");
    format!(
        "there is no method `{method}`; check its spelling, and that SPDK was built with its module (`{module}`)"
    )
}

/// Where SPDK cannot decode the parameters, it only names its decoder, in the reply or in its log.
fn explain(code: i64, message: String, mark: &Mark) -> String {
    const DECODER: &str = "spdk_json_decode_object";
    const CAUSE: &str = "a parameter is unknown, missing or of the wrong type";
    match mark.explain(&message) {
        _ if message.contains(DECODER) => CAUSE.to_owned(),
        text if code == i64::from(INVALID_PARAMS) && text.contains(DECODER) => mark.explain(CAUSE),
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
    let (visit, mark) = (Visit::begin()?, Mark::now());
    let failed = |code, message| Error::Rpc {
        method: method.to_owned(),
        code,
        message,
    };
    let exchange = || -> io::Result<Response> {
        let mut request = json!({ "jsonrpc": "2.0", "id": 1, "method": method });
        match serde_json::to_value(params)? {
            Value::Null => {}
            params => request["params"] = params,
        }
        let mut socket = UnixStream::connect(&visit.socket)?;
        socket.write_all(request.to_string().as_bytes())?;
        Ok(Response::deserialize(
            &mut serde_json::Deserializer::from_reader(BufReader::new(socket)),
        )?)
    };
    let Response { result, error } =
        exchange().map_err(|error| failed(INTERNAL_ERROR.into(), mark.explain(error)))?;
    match error {
        Some(Fault { code, .. }) if code == i64::from(NO_SUCH_METHOD) => {
            Err(failed(code, no_such_method(method)))
        }
        Some(Fault { code, message }) => Err(failed(code, explain(code, message, &mark))),
        None => serde_json::from_value(result).map_err(|error| {
            failed(
                INTERNAL_ERROR.into(),
                format!("its result is not what was expected: {error}"),
            )
        }),
    }
}
