//! QEMU's firmware as the guest of `--vhost-user`.

use crate::served::*;

/// Shell functions. `monitor` gives QEMU a command, and waits until it has been carried out.
const FUNCTIONS: &str = r#"
    cd "$SOCKETS"; count=7000; trap 'kill -KILL $server $qemu' EXIT
    wait_for() { until grep -qs "$@"; do sleep 0.02; done; }
    serve() { rm -f ready; "$RMI" serve --file disk --size 1M --vhost-user vm >ready 2>>log & server=$!; wait_for vm ready; }
    make_bootable() {
      { printf '\272\370\3\260h\356\260i\356\260\n\356\364'; head -c 497 /dev/zero; printf '\125\252'; } |
        dd of=disk conv=notrunc status=none
    }
    shared='-object memory-backend-memfd,id=memory,size=64M,share=on -machine memory-backend=memory'
    boot() {
      mkfifo commands; exec 3<>commands
      qemu-system-x86_64 -nodefaults -display none -m 64M -serial file:serial -monitor stdio "$@" <commands >replies \
        -debugcon file:firmware -global isa-debugcon.iobase=0x402 \
        -chardev socket,id=disk,path=vm,reconnect=1 -device vhost-user-blk-pci,chardev=disk &
      qemu=$!
    }
    monitor() { count=$((count + 1)); printf '%s\nprint /d %d\n' "$1" $count >&3; wait_for "^$count" replies; }
"#;

fn run(script: &str) -> String {
    ServeSandbox::new().run(&format!("{FUNCTIONS}\n{script}"))
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn needs_qemu_which_boots_from_a_server_that_was_restarted_before_the_guest_began() {
    let script = r#"serve; boot $shared -S; monitor 'info status'
        kill -KILL $server; wait $server || true; make_bootable; serve
        until "$RMI" dump $server | grep 'connection of' >/dev/null; do sleep 0.1; done
        monitor cont; wait_for hi serial; cat serial"#;
    assert_eq!(run(script).trim(), "hi");
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn needs_qemu_which_goes_on_or_is_explained_after_a_restart_while_the_guest_was_paused() {
    let script = r#"serve; boot $shared; wait_for 'No bootable device' firmware; monitor stop
        kill -KILL $server; wait $server || true; make_bootable; serve
        until "$RMI" dump $server | grep 'connection of' >/dev/null; do sleep 0.1; done
        monitor cont; monitor system_reset; wait_for . serial log; cat serial log"#;
    let output = run(script);
    assert!(
        output.starts_with('h') || output.contains("QEMU 7.2"),
        "{output}"
    );
}

#[test]
#[ignore = "needs QEMU; scripts/test runs it"]
fn needs_qemu_whose_unshared_memory_is_explained() {
    let log = run("serve; boot; wait_for . log; cat log");
    assert_mentions(&log, &["has not shared", "share=on"]);
}
