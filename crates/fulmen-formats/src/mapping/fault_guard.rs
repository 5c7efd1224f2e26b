//! Keeps the process alive when a mapped file is cut short, or its disk fails.
//!
//! Reading a page that the file can no longer supply raises SIGBUS. The handler then puts zeros in
//! place of that whole mapping, and notes the fault. The interrupted computation runs to its end,
//! and the check that follows it fails.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// All guarded mappings. The signal handler may take this lock, because it runs on a thread that
/// was reading mapped bytes, and no code reads those while it holds the lock.
static GUARDED: Mutex<Vec<GuardedMapping>> = Mutex::new(Vec::new());

struct GuardedMapping {
    addresses: Range<usize>,
    has_faulted: bool,
}

fn lock_guarded() -> MutexGuard<'static, Vec<GuardedMapping>> {
    GUARDED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Guards one mapping until it is dropped, which must happen before the mapping is.
#[derive(Debug)]
pub(super) struct FaultGuard {
    addresses: Range<usize>,
}

impl FaultGuard {
    /// `mapping` must be the whole of a file's mapping.
    pub fn new(mapping: &memmap2::Mmap) -> Self {
        // Windows refuses to shorten a mapped file.
        #[cfg(unix)]
        handler::install();
        let start = mapping.as_ptr().addr();
        let addresses = start..start + mapping.len();
        lock_guarded().push(GuardedMapping {
            addresses: addresses.clone(),
            has_faulted: false,
        });
        Self { addresses }
    }

    /// Whether the mapping has been replaced by zeros.
    pub fn has_faulted(&self) -> bool {
        lock_guarded()
            .iter()
            .any(|mapping| mapping.addresses == self.addresses && mapping.has_faulted)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        lock_guarded().retain(|mapping| mapping.addresses != self.addresses);
    }
}

// `signal-hook` cannot serve here. It calls the earlier handler first, and Rust's own handler for
// stack overflows then restores the default action.
#[cfg(unix)]
#[allow(unsafe_code)]
mod handler {
    use std::ffi::{c_int, c_void};
    use std::sync::OnceLock;
    use std::{mem, ptr};

    use libc::{SIGBUS, siginfo_t};

    use super::lock_guarded;

    type PlainHandler = extern "C" fn(c_int);
    type HandlerWithInfo = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

    /// The action that SIGBUS had before, which still gets every signal that is not ours.
    static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

    /// Installs the handler, once for the process.
    pub fn install() {
        // SAFETY: all zeros is a valid `sigaction`, both pointers are to locals, and the handler
        // has the signature that `SA_SIGINFO` asks for.
        EARLIER_ACTION.get_or_init(|| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_bus_error as HandlerWithInfo as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            let mut earlier: libc::sigaction = mem::zeroed();
            libc::sigaction(SIGBUS, &action, &mut earlier);
            earlier
        });
    }

    extern "C" fn on_bus_error(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes a valid `siginfo_t`.
        let details = unsafe { &*info };
        // A signal that a program sent has another code, and could interrupt the lock's holder.
        if details.si_code == libc::BUS_ADRERR {
            // SAFETY: with this code, the structure holds the address of the fault.
            let address = unsafe { details.si_addr() }.addr();
            if replace_with_zeros(address) {
                return;
            }
        }
        pass_on(signal, info, context);
    }

    /// Replaces the guarded mapping that holds `address`. Returns whether that was done.
    fn replace_with_zeros(address: usize) -> bool {
        let mut guarded = lock_guarded();
        let Some(mapping) = guarded
            .iter_mut()
            .find(|mapping| mapping.addresses.contains(&address))
        else {
            return false;
        };
        mapping.has_faulted = true;
        // SAFETY: the range is exactly one read-only mapping of ours, which cannot be unmapped
        // while the lock is held. It stays readable, and its owner unmaps it as before.
        let result = unsafe {
            libc::mmap(
                ptr::without_provenance_mut(mapping.addresses.start),
                mapping.addresses.len(),
                libc::PROT_READ,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
                -1,
                0,
            )
        };
        result != libc::MAP_FAILED
    }

    /// Gives the signal to the earlier handler, or ends the process if there was none.
    fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
        let earlier = EARLIER_ACTION
            .get()
            .filter(|action| ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction));
        // SAFETY: an action's flags say which signature its handler has. `signal` and `raise` may
        // be called in a handler.
        unsafe {
            match earlier {
                Some(action) if action.sa_flags & libc::SA_SIGINFO != 0 => {
                    let handler = mem::transmute::<usize, HandlerWithInfo>(action.sa_sigaction);
                    handler(signal, info, context);
                }
                Some(action) => mem::transmute::<usize, PlainHandler>(action.sa_sigaction)(signal),
                None => {
                    libc::signal(signal, libc::SIG_DFL);
                    libc::raise(signal);
                }
            }
        }
    }
}
