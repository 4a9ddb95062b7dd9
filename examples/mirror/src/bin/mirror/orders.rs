//! What an operator can have a running node do.

use rmi_mirror::Mirror;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Order {
    Status,
    Verify,
    Promote { force: bool },
    Discard,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// For the standard output.
    pub text: String,
    /// Why the command fails, if it does.
    pub problem: Option<String>,
}

const UNREPAIRED: &str = "some blocks could not be repaired; write them again through the volume, \
    as from a backup";

impl Order {
    pub fn carry_out(self, mirror: &Mirror, progress: impl FnMut(u64)) -> Answer {
        let status = |()| Answer {
            text: mirror.status().to_string(),
            problem: None,
        };
        let answer = match self {
            Self::Status => Ok(status(())),
            Self::Promote { force } => mirror.promote(force).map(status),
            Self::Discard => mirror.discard_changes().map(status),
            Self::Verify => (mirror.verify(progress).map_err(Into::into)).map(|findings| Answer {
                text: findings.to_string(),
                problem: (!findings.unrepaired.is_empty()).then(|| UNREPAIRED.to_owned()),
            }),
        };
        answer.unwrap_or_else(|error| Answer {
            problem: Some(format!("{error:#}")),
            ..Answer::default()
        })
    }
}
