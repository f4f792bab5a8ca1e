//! The error type of the crate.

/// The reason that a fit or a search has no result.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("column {column} is a linear combination of the columns before it")]
    Aliased { column: usize },
    #[error("the full model leaves no residual degrees of freedom to estimate the variance for Cp")]
    UndefinedVariance,
    #[error("interrupted before any result was found")]
    Interrupted,
    #[error("cannot start worker threads: {0}")]
    Threads(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] with `message` unless `condition` holds.
pub(crate) fn require(condition: bool, message: &str) -> Result<()> {
    condition.ok_or_else(|| Error::Invalid(message.to_owned()))
}
