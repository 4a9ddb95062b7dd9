//! The only names that a layer may take from a later one. It stores each, and never looks inside.

/// A parker carries these for the `wait` layer.
pub(crate) type WaitNode = crate::wait::OwnNode;
pub(crate) type Label = crate::wait::Label;

/// A fiber points to the task that it runs.
pub(crate) type TaskHeader = crate::task::Header;

/// A task carries the terms on which a reactor starts it.
pub(crate) type Terms = crate::reactor::Terms;

/// A runtime's shared state holds the OS thread of its scheduler.
pub(crate) type ControlLoop = crate::power::ControlLoop;

/// And its metrics.
pub(crate) type Metrics = crate::metrics::Registry;
