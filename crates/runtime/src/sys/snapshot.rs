//! A copy of an interrupted OS thread's registers and stack, from which another finds its callers.
//!
//! The signal handler only copies words. It calls no unwinder, since the interrupted code may hold the
//! unwinder's lock, the loader's or the allocator's.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr, slice};

/// Frames further out than this are left out of a backtrace.
const MOST_WORDS: usize = (128 << 10) / WORD;
const WORD: usize = size_of::<usize>();

/// The DWARF numbers of the stack pointer and of the return address, and the bytes below the stack
/// pointer that a function may use.
#[cfg(target_arch = "x86_64")]
pub(crate) const ABI: (usize, usize, usize) = (7, 16, 128);
#[cfg(target_arch = "aarch64")]
pub(crate) const ABI: (usize, usize, usize) = (31, 30, 0);

#[derive(Clone, Copy, Default)]
pub(crate) struct Registers {
    pub(crate) instruction: usize,
    /// By DWARF number.
    pub(crate) general: [usize; 32],
}

impl Registers {
    /// # Safety
    /// The kernel passed `context` to a handler that is running.
    pub(super) unsafe fn of_signal(context: *const libc::ucontext_t) -> Self {
        // SAFETY: the kernel fills this part of every context.
        let saved = unsafe { &(*context).uc_mcontext };
        let mut general = [0; 32];
        #[cfg(target_arch = "x86_64")]
        let instruction = {
            use libc::{
                REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP,
            };
            let named = [
                REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP,
            ];
            for (to, from) in general
                .iter_mut()
                .zip(named.into_iter().chain(REG_R8..REG_R8 + 8))
            {
                *to = saved.gregs[from as usize] as usize;
            }
            saved.gregs[libc::REG_RIP as usize] as usize
        };
        #[cfg(target_arch = "aarch64")]
        let instruction = {
            for (to, &from) in general.iter_mut().zip(saved.regs.iter().chain([&saved.sp])) {
                *to = from as usize;
            }
            saved.pc as usize
        };
        Self {
            instruction,
            general,
        }
    }

    pub(crate) fn stack_pointer(&self) -> usize {
        self.general[ABI.0]
    }
}

/// A signal handler fills it, and whoever asked for that reads it afterwards.
pub(crate) struct Snapshot {
    instruction: AtomicUsize,
    general: [AtomicUsize; 32],
    /// The addresses that `words` were copied from.
    copied: [AtomicUsize; 2],
    words: Box<[AtomicUsize]>,
}

impl Snapshot {
    pub(crate) fn new() -> Self {
        Self {
            instruction: AtomicUsize::new(0),
            general: Default::default(),
            copied: Default::default(),
            words: (0..MOST_WORDS).map(|_| AtomicUsize::new(0)).collect(),
        }
    }

    /// Copies the registers, and the used part of `stack` if they point into it. Neither allocates
    /// nor locks.
    ///
    /// # Safety
    /// `stack` is one of the calling OS thread's stacks, and is mapped from its stack pointer up.
    pub(crate) unsafe fn fill(&self, registers: &Registers, stack: Range<usize>) {
        self.instruction.store(registers.instruction, Relaxed);
        let general = self.general.iter().zip(registers.general);
        general.for_each(|(to, value)| to.store(value, Relaxed));
        let pointer = registers.stack_pointer() / WORD * WORD;
        // A function may have saved registers just below the pointer, if that page is known to exist.
        let start = pointer - ABI.2.min(pointer % 4096);
        let count = match stack.contains(&pointer) {
            true => MOST_WORDS.min((stack.end - start) / WORD),
            false => 0,
        };
        for (to, address) in self.words[..count].iter().zip((start..).step_by(WORD)) {
            let word: usize;
            // SAFETY: the address is mapped. A load in assembly may read bytes that were never
            // written, or that a sanitizer has fenced off.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("mov {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly));
                #[cfg(target_arch = "aarch64")]
                asm!("ldr {}, [{}]", out(reg) word, in(reg) address, options(nostack, readonly));
            }
            to.store(word, Relaxed);
        }
        self.copied[0].store(start, Relaxed);
        self.copied[1].store(start + count * WORD, Relaxed);
    }

    pub(crate) fn registers(&self) -> Registers {
        Registers {
            instruction: self.instruction.load(Relaxed),
            general: self.general.each_ref().map(|it| it.load(Relaxed)),
        }
    }

    /// The word that was at `address`, if it has been copied.
    pub(crate) fn word_at(&self, address: usize) -> Option<usize> {
        let copied = self.copied[0].load(Relaxed)..self.copied[1].load(Relaxed);
        let index = copied
            .contains(&address)
            .then(|| (address - copied.start) / WORD)?;
        Some(self.words.get(index)?.load(Relaxed))
    }
}

/// The addresses of the calling OS thread's own stack, or none if the C library does not tell.
pub(crate) fn own_stack() -> Range<usize> {
    let (mut start, mut size) = (ptr::null_mut(), 0);
    // SAFETY: the attributes are read and destroyed only once they have been filled in.
    unsafe {
        let mut attributes = mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
            libc::pthread_attr_destroy(&mut attributes);
        }
    }
    start.addr()..start.addr() + size
}

/// Gives `read` the loaded segment that holds the unwind tables for the code at `address`, and the
/// offset of `.eh_frame_hdr` in it. It waits for the loader's lock, and `read` must not panic.
pub(crate) fn with_unwind_tables(address: usize, mut read: impl FnMut(&[u8], usize)) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn each(
        object: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes one of its objects, and the argument that it was given below.
        unsafe { (*visit.cast::<Visit<'_>>())(&*object) }.into()
    }
    let mut visit: Visit<'_> = &mut |object| {
        // SAFETY: the loader keeps the object and its headers in place during the call.
        let headers = unsafe { slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()) };
        let segments = |kind: u32, flags: u32| {
            let chosen = headers
                .iter()
                .filter(move |it| it.p_type == kind && it.p_flags & flags == flags);
            chosen.map(|it| {
                let start = object.dlpi_addr.wrapping_add(it.p_vaddr) as usize;
                start..start + it.p_filesz as usize
            })
        };
        let has_code = segments(libc::PT_LOAD, libc::PF_X).any(|it| it.contains(&address));
        if has_code
            && let Some(index) = segments(libc::PT_GNU_EH_FRAME, 0).next()
            && let Some(holder) =
                segments(libc::PT_LOAD, libc::PF_R).find(|it| it.contains(&index.start))
            && !segments(libc::PT_LOAD, libc::PF_W).any(|it| it == holder)
        {
            let start = ptr::with_exposed_provenance(holder.start);
            // SAFETY: the segment is readable and not writable, and stays loaded during the call.
            read(
                unsafe { slice::from_raw_parts(start, holder.len()) },
                index.start - holder.start,
            );
        }
        has_code
    };
    // SAFETY: `each` takes the argument for what it is, and the call ends before `visit` does.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}
