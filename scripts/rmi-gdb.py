"""gdb commands for rmi's threads, in a live process or a core file.

    (gdb) source scripts/rmi-gdb.py
    (gdb) rmi threads
    (gdb) rmi bt [NUMBER...]

It reads the table in crates/runtime/src/wait/debugger.rs, so the program needs its symbols, but no
debug information for rmi's types. Backtraces are for x86-64.
"""

import re
import struct
from collections import namedtuple

import gdb
from gdb.unwinder import Unwinder, register_unwinder

Layout = namedtuple(
    "Layout",
    "version newest state older coroutine coroutine_end stack reason parked_at spawned_at name runtime reactor",
)
FrameId = namedtuple("FrameId", "sp pc")
WAITING, ON_HELPER, MOST_FRAMES = 1, 0xFFFFFFFF, 200


def read(address, form):
    return struct.unpack(form, gdb.selected_inferior().read_memory(address, struct.calcsize(form)))


def word(address):
    return read(address, "Q")[0]


def text(address):
    """A `&str`, with nothing in it that a terminal would act on."""
    start, length = read(address, "QQ")
    raw = read(start, f"{min(length, 1024)}s")[0] if length else b""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in raw.decode(errors="replace"))


def place(address):
    return "{}:{}:{}".format(text(address), *read(address + 16, "II"))


def find_layout():
    listed = gdb.execute("info variables -q RMI_PARKER_LAYOUT", to_string=True)
    if found := re.search(r"^(0x[0-9a-f]+)\s", listed, re.MULTILINE):
        address = int(found[1], 16)
    elif symbol := gdb.lookup_static_symbol(name := "rmi_runtime::wait::debugger::RMI_PARKER_LAYOUT") or gdb.lookup_global_symbol(name):
        address = int(symbol.value().address)
    else:
        raise gdb.GdbError("this program does not use rmi, or its symbols have been stripped")
    if word(address) != 1:
        raise gdb.GdbError("this script does not match the program's version of rmi")
    return Layout(*read(address, f"{len(Layout._fields)}Q"))


class Thread:
    def __init__(self, parker, layout):
        self.parker, self.layout = parker, layout
        self.low, self.top = read(parker + layout.stack, "QQ")
        self.reactor = read(parker + layout.reactor, "I")[0]

    def os_thread(self, stack_pointers):
        """The one that is running this thread, if any is."""
        return next((it for sp, it in stack_pointers if self.low <= sp < self.top), None)

    def describe(self, stack_pointers):
        parker, layout = self.parker, self.layout
        where = "a spawn_blocking helper" if self.reactor == ON_HELPER else f"reactor {self.reactor}"
        if read(parker + layout.state, "I")[0] == WAITING:
            state = f"parked in {text(word(parker + layout.reason))} at {place(word(parker + layout.parked_at))}"
        else:
            state = "running" if self.reactor == ON_HELPER or self.os_thread(stack_pointers) else "ready to run"
        name, runtime = text(parker + layout.name) or "<unnamed>", word(parker + layout.runtime)
        return f"'{name}' on {where} of runtime {runtime}, spawned at {place(word(parker + layout.spawned_at))}: {state}"

    def saved_registers(self):
        """The coroutine's lowest pointer into its stack is where the switch has pushed these."""
        words = read(self.parker + self.layout.coroutine, f"{(self.layout.coroutine_end - self.layout.coroutine) // 8}Q")
        sp = min(it for it in words if self.low < it < self.top)
        rip, rbx, rbp = read(sp, "QQQ")
        return {"rip": rip, "rbx": rbx, "rbp": rbp, "rsp": sp + 24}


def threads():
    """Oldest first."""
    layout, found = find_layout(), []
    parker = word(layout.newest)
    while parker:
        if word(parker + layout.spawned_at):
            found.append(Thread(parker, layout))
        parker = word(parker + layout.older)
    return found[::-1]


def stack_pointer(frame):
    return int(frame.read_register("sp"))


def all_stack_pointers():
    selected, found = gdb.selected_thread(), []
    for os_thread in gdb.selected_inferior().threads():
        os_thread.switch()
        found.append((stack_pointer(gdb.newest_frame()), os_thread))
    selected.switch()
    return found


class Splice(Unwinder):
    """Makes a suspended thread look like the caller of the innermost frame, since a core file's
    registers cannot be set."""

    def __init__(self):
        super().__init__("rmi")
        self.at = self.registers = None

    def __call__(self, frame):
        if self.registers is None or stack_pointer(frame) != self.at:
            return None
        info = frame.create_unwind_info(FrameId(gdb.Value(1).cast(frame.read_register("sp").type), frame.read_register("pc")))
        for name, value in self.registers.items():
            info.add_saved_register(name, gdb.Value(struct.pack("Q", value), frame.read_register(name).type))
        return info


SPLICE = Splice()
register_unwinder(None, SPLICE, replace=True)


def print_frames(thread):
    frame, printed = gdb.newest_frame(), 0
    while frame and printed < MOST_FRAMES:
        if thread.low <= stack_pointer(frame) < thread.top:
            line = frame.find_sal()
            source = f" at {line.symtab.filename}:{line.line}" if line.symtab else ""
            print(f"    {frame.name() or hex(frame.pc())}{source}")
            printed += 1
        elif printed:
            break
        frame = frame.older()


def print_backtrace(thread, stack_pointers):
    selected, running = gdb.selected_thread(), thread.os_thread(stack_pointers)
    try:
        if thread.reactor == ON_HELPER:
            return print("    it has an OS thread of its own; see `info threads`")
        if running:
            running.switch()
        elif "x86-64" not in gdb.selected_inferior().architecture().name():
            return print("    backtraces of parked threads need x86-64")
        else:
            SPLICE.at, SPLICE.registers = stack_pointer(gdb.newest_frame()), thread.saved_registers()
            gdb.invalidate_cached_frames()
        print_frames(thread)
    except (gdb.error, ValueError) as error:
        print(f"    its stack cannot be read: {error}")
    finally:
        SPLICE.registers = None
        gdb.invalidate_cached_frames()
        selected.switch()


class Listing(gdb.Command):
    def __init__(self, name, has_backtraces):
        super().__init__(name, gdb.COMMAND_STACK)
        self.has_backtraces = has_backtraces

    def invoke(self, argument, _from_terminal):
        if gdb.selected_thread() is None:
            raise gdb.GdbError("there is no process or core file")
        numbered, stack_pointers = {str(number): it for number, it in enumerate(threads(), 1)}, all_stack_pointers()
        for number in argument.split() or numbered:
            if number not in numbered:
                raise gdb.GdbError(f"there is no thread {number}; `rmi threads` lists them")
            print(f"{number:>4} {numbered[number].describe(stack_pointers)}")
            if self.has_backtraces:
                print_backtrace(numbered[number], stack_pointers)


class Rmi(gdb.Command):
    """Commands for rmi's threads."""


class Threads(Listing):
    """List rmi's threads."""


class Backtraces(Listing):
    """Print the backtraces of rmi's threads: all, or those with the given numbers."""


Rmi("rmi", gdb.COMMAND_STACK, prefix=True)
Threads("rmi threads", False)
Backtraces("rmi bt", True)
