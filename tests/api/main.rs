//! The public API, tested as a user would call it. One binary, since linking is slow.

mod balancing;
mod blocking;
mod cancellation;
mod classes;
mod futures;
mod i_structures;
mod idle;
mod locals;
mod locks;
mod once;
mod pollers;
mod pool;
mod queue_model;
mod queues;
mod rcu;
mod scopes;
mod select;
mod settings;
mod shutdown;
mod spinning;
mod stacks;
mod stress;
mod support;
mod threads;
