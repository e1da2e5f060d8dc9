//! Choosing an instruction set at run time.

use std::{fmt, str::FromStr};

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
use crate::simd::scalar::Scalar;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this CPU is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Token);

/// What [`vectorize!`](crate::vectorize) matches on. Not part of the API.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonI8mm(Neon<true>),
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const SCALAR: Isa = Isa(Token::Scalar(Scalar));

    /// Every instruction set that this CPU can run, slowest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        [
            Some(Self::SCALAR.0),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Token::Neon),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Token::NeonI8mm),
        ]
        .into_iter()
        .flatten()
        .map(Isa)
    }

    /// The fastest instruction set that this CPU can run.
    pub fn best() -> Isa {
        Self::available().last().unwrap_or(Self::SCALAR)
    }

    /// `scalar`, `avx2`, `avx512-vnni`, `neon` or `neon-i8mm`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Token::Scalar(_) => "scalar",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512-vnni",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Token::NeonI8mm(_) => "neon-i8mm",
        }
    }

    #[doc(hidden)]
    pub fn token(self) -> Token {
        self.0
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The named instruction set is unknown, or this CPU lacks it.
#[derive(Debug, thiserror::Error)]
#[error("this CPU cannot run `{asked}`; it can run {available}")]
pub struct IsaError {
    asked: String,
    available: String,
}

impl FromStr for Isa {
    type Err = IsaError;

    fn from_str(name: &str) -> Result<Self, IsaError> {
        Self::available().find(|isa| isa.name() == name).ok_or_else(|| IsaError {
            asked: name.to_owned(),
            available: Self::available().map(Isa::name).collect::<Vec<_>>().join(", "),
        })
    }
}

/// Evaluates `body` with `s` bound to the [`Simd`](crate::Simd) implementation of an [`Isa`].
///
/// Functions that `body` calls with `s` must be `#[inline(always)]` and must not pass vectors
/// through closures: code that is not inlined is compiled without the instruction set, which is
/// correct but many times slower.
#[macro_export]
macro_rules! vectorize {
    ($isa:expr, |$s:pat_param| $body:expr) => {
        match $crate::Isa::token($isa) {
            $crate::Token::Scalar(token) => $crate::vectorize!(@run token, $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx2(token) => $crate::vectorize!(@run token, $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::Token::Avx512(token) => $crate::vectorize!(@run token, $s, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Token::Neon(token) => $crate::vectorize!(@run token, $s, $body),
            #[cfg(target_arch = "aarch64")]
            $crate::Token::NeonI8mm(token) => $crate::vectorize!(@run token, $s, $body),
        }
    };
    (@run $token:ident, $s:pat_param, $body:expr) => {
        $crate::Simd::enable($token, #[inline(always)] |$s| $body)
    };
}
