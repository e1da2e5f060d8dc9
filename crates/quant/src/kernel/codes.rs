//! How stored codes become the unsigned bytes that a dot product takes.

use crate::levels::{DOUBLED_E2M1, ODD, UNEVEN};

pub(crate) trait Codes {
    /// `None` if codes are multiplied as they are stored.
    const TABLE: Option<Table>;
}

/// Sixteen levels, as centred codes of `bits` bits.
pub(crate) struct Table {
    pub(crate) codes: [u8; 16],
    pub(crate) bits: usize,
}

impl Table {
    const fn new(levels: [i8; 16], bits: usize) -> Table {
        let (mut codes, mut i) = ([0; 16], 0);
        while i < 16 {
            let code = levels[i] as i32 + (1 << (bits - 1));
            assert!(code >> bits == 0, "a level needs more bits");
            codes[i] = code as u8;
            i += 1;
        }
        Table { codes, bits }
    }
}

pub(crate) struct Plain;
pub(crate) struct Uneven;
pub(crate) struct Fp4;
pub(crate) struct Odd;

impl Codes for Plain {
    const TABLE: Option<Table> = None;
}

impl Codes for Uneven {
    const TABLE: Option<Table> = Some(Table::new(UNEVEN, 8));
}

impl Codes for Fp4 {
    const TABLE: Option<Table> = Some(Table::new(DOUBLED_E2M1, 5));
}

impl Codes for Odd {
    const TABLE: Option<Table> = Some(Table::new(ODD, 5));
}
