//! The return addresses in a [`Snapshot`], by the program's unwind tables.
//!
//! Every read is from the copy, so wrong tables, or an interruption in the middle of a stack switch, can
//! only end the backtrace early.

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, NativeEndian, RegisterRule};
use gimli::{UnwindContext, UnwindSection};

use crate::sys::contain;
use crate::sys::snapshot::{ABI, Registers, Snapshot, with_unwind_tables};
use crate::sys::unwind::MOST_FRAMES;

const STACK_POINTER: usize = ABI.0;
const RETURN_ADDRESS: usize = ABI.1;

/// Arm signs a return address in the bits above these.
const ADDRESS_BITS: usize = if cfg!(target_arch = "aarch64") {
    (1 << 48) - 1
} else {
    usize::MAX
};

/// Innermost first. Each is just past the instruction that it stands for, as a return address is.
pub(super) fn return_addresses(snapshot: &Snapshot) -> Vec<usize> {
    let mut innermost = snapshot.registers();
    innermost.instruction = innermost.instruction.wrapping_add(1);
    let frames = std::iter::successors(Some(innermost), |frame| {
        let mut caller = None;
        with_unwind_tables(frame.instruction.wrapping_sub(1), |segment, index| {
            caller = contain(|| caller_of(frame, snapshot, segment, index)).flatten();
        });
        caller
    });
    frames
        .map(|frame| frame.instruction)
        .take(MOST_FRAMES)
        .collect()
}

/// `segment` holds both tables, and `.eh_frame_hdr` begins at `index` in it.
fn caller_of(
    frame: &Registers,
    snapshot: &Snapshot,
    segment: &[u8],
    index: usize,
) -> Option<Registers> {
    let start = segment.as_ptr().addr() as u64;
    let bases = BaseAddresses::default().set_eh_frame_hdr(start + index as u64);
    let header = EhFrameHdr::new(&segment[index..], NativeEndian);
    let header = header.parse(&bases, size_of::<usize>() as u8).ok()?;
    let address = header.eh_frame_ptr().direct().ok()?;
    let table = EhFrame::new(
        segment.get(address.checked_sub(start)? as usize..)?,
        NativeEndian,
    );
    let (bases, mut context) = (bases.set_eh_frame(address), UnwindContext::new());
    let inside = frame.instruction as u64 - 1;
    let rules = header.table()?.unwind_info_for_address(
        &table,
        &bases,
        &mut context,
        inside,
        EhFrame::cie_from_offset,
    );
    let rules = rules.ok()?;

    let CfaRule::RegisterAndOffset { register, offset } = *rules.cfa() else {
        return None;
    };
    let top = frame
        .general
        .get(usize::from(register.0))?
        .wrapping_add_signed(offset as isize);
    let mut caller = *frame;
    caller.general[STACK_POINTER] = top;
    // On x86 no register holds the return address. On Arm one does, until a function saves it.
    if cfg!(target_arch = "x86_64") {
        caller.general[RETURN_ADDRESS] = 0;
    }
    for (register, rule) in rules.registers() {
        let value = match *rule {
            RegisterRule::Offset(offset) => {
                snapshot.word_at(top.wrapping_add_signed(offset as isize))
            }
            RegisterRule::Register(other) => frame.general.get(usize::from(other.0)).copied(),
            RegisterRule::SameValue => continue,
            _ => None,
        };
        if let Some(to) = caller.general.get_mut(usize::from(register.0)) {
            *to = value.unwrap_or(0);
        }
    }
    caller.instruction = caller.general[RETURN_ADDRESS] & ADDRESS_BITS;
    let is_further_out = top > frame.stack_pointer()
        || top == frame.stack_pointer() && caller.instruction != frame.instruction;
    (caller.instruction != 0 && is_further_out).then_some(caller)
}
