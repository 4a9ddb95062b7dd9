//! The verbs transport in a build that lacks it.

use std::net::SocketAddr;

use super::{Fabric, NoVerbs};
use crate::types::NodeBuilder;

pub(super) fn open(
    _: &NodeBuilder,
    _: &[SocketAddr],
    _: usize,
) -> Result<Box<dyn Fabric>, NoVerbs> {
    let why = "this program was built without the feature `verbs`";
    Err(NoVerbs::Absent(why.to_owned()))
}
