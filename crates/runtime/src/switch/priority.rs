//! The two priorities.

/// Which ready threads and waiting tasks a reactor serves first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Ordinary work.
    #[default]
    Normal,
    /// Runs before ordinary work, which still advances in every turn.
    High,
}
