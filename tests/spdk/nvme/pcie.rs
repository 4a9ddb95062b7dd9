//! The guest's second PCIe controller, which has one I/O queue, a slow namespace, and bad luck.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use rmi::block::ErrorKind;
use rmi::spdk::nvme::{ConnectOptions, Controller};
use rmi::spdk::{self, Bdev};
use serde_json::{Value, json};

use super::failures::Returned;
use super::queues::use_from_every_reactor;
use crate::rig::*;
use crate::support::*;

pub const ADDRESS: &str = "0000:00:11.0";
const SPELLINGS: [&str; 4] = [ADDRESS, "00:11.0", "0:0:11.0", "0000.00.11.0"];

/// The numbers are not those of the first controller, whose commands are looked for in a trace.
const FAST: u32 = 3;
/// Each read of a block but the first waits for four seconds, and then gives sevens.
const SLOW: u32 = 4;

/// Bits of the PCI command register.
const MEMORY_SPACE: u8 = 1 << 1;
const BUS_MASTER: u8 = 1 << 2;

pub fn guest_options(folder: &Path) -> Vec<String> {
    let mut arguments = vec![
        "-device".into(),
        "nvme,id=second,serial=second,addr=11,max_ioqpairs=1".into(),
    ];
    for (id, limit) in [(FAST, ""), (SLOW, ",throttling.bps-read=1024")] {
        let file = folder.join(id.to_string());
        fs::write(&file, vec![7; 1 << 20]).unwrap();
        let file = file.to_str().unwrap().replace(',', ",,");
        arguments.extend([
            "-drive".into(),
            format!("file={file},if=none,format=raw,id=second{id}{limit}"),
            "-device".into(),
            format!("nvme-ns,bus=second,nsid={id},drive=second{id}"),
        ]);
    }
    arguments
        .into_iter()
        .flat_map(|it| ["--qemu".into(), it])
        .collect()
}

fn attach_bdev(address: &str) -> Result<Value, spdk::Error> {
    let params = json!({ "name": "second", "trtype": "pcie", "traddr": address });
    spdk::rpc::call("bdev_nvme_attach_controller", &params)
}

/// Waits until the device is free.
pub fn detach_bdev(name: &str) {
    rpc("bdev_nvme_detach_controller", json!({ "name": name }));
    while get("bdev_nvme_get_controllers") != json!([]) {
        rmi::sleep(SHORT);
    }
}

fn configuration_space() -> File {
    let path = format!("/sys/bus/pci/devices/{ADDRESS}/config");
    File::options().read(true).write(true).open(path).unwrap()
}

fn command_register() -> u8 {
    let mut value = [0];
    configuration_space().read_exact_at(&mut value, 4).unwrap();
    value[0]
}

fn turn_off(bit: u8) {
    configuration_space()
        .write_all_at(&[command_register() & !bit], 4)
        .unwrap();
}

fn disable_behind_the_drivers_back() {
    /// The offset of the register CC.
    const CONFIGURATION: usize = 0x14;
    let path = format!("/sys/bus/pci/devices/{ADDRESS}/resource0");
    let file = File::options().read(true).write(true).open(path).unwrap();
    let (rights, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
    // SAFETY: the mapping is new, is of an emulated device's registers, and has that register.
    unsafe {
        let registers = libc::mmap(std::ptr::null_mut(), 4096, rights, libc::MAP_SHARED, fd, 0);
        assert_ne!(registers, libc::MAP_FAILED);
        registers
            .byte_add(CONFIGURATION)
            .cast::<u32>()
            .write_volatile(0);
        libc::munmap(registers, 4096);
    }
}

fn two_reactors_share_its_queue_and_no_bdev_gets_it() {
    let controller = Controller::connect(ADDRESS).unwrap();
    assert_eq!(
        (controller.io_queues(), rmi::Handle::current().reactors()),
        (1, 2)
    );
    for address in SPELLINGS {
        assert_mentions(
            attach_bdev(address).unwrap_err(),
            &[address, "nvme::Controller"],
        );
        let again = Controller::connect(&format!("trtype:PCIe traddr:{address}"));
        assert_eq!(again.unwrap_err().kind(), ErrorKind::Busy);
    }
    use_from_every_reactor(&controller.namespace(FAST).unwrap(), 16);
}

fn a_command_that_times_out_never_reaches_its_buffer() {
    let options = ConnectOptions::new().with_timeout(Duration::from_secs(2));
    let slow = Controller::connect_with(ADDRESS, options)
        .unwrap()
        .namespace(SLOW)
        .unwrap();
    let (buffer, error) = Returned::by(&slow);
    assert_eq!(error.kind(), ErrorKind::Offline);
    assert_mentions(error, &[ADDRESS, "within 2s"]);
    drop(slow);
    // The emulator would finish the old read before this one.
    let slow = Controller::connect(ADDRESS)
        .unwrap()
        .namespace(SLOW)
        .unwrap();
    assert_eq!(read(&slow, 0).unwrap(), 7);
    buffer.assert_untouched();
}

fn one_that_is_no_longer_ready_fails_without_a_timeout() {
    let fast = Controller::connect(ADDRESS)
        .unwrap()
        .namespace(FAST)
        .unwrap();
    disable_behind_the_drivers_back();
    assert_mentions(read(&fast, 0).unwrap_err(), &["fatal error"]);
}

fn a_bdev_keeps_controllers_off_and_times_out() {
    rpc("bdev_nvme_set_options", json!({ "timeout_us": 2_000_000 }));
    attach_bdev("00:11.0").unwrap();
    for address in SPELLINGS {
        let error = Controller::connect(&format!("trtype:PCIe traddr:{address}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Busy);
        assert_mentions(error, &["NVMe bdev", "bdev_nvme_detach_controller"]);
    }
    let slow = Bdev::open(&format!("secondn{SLOW}")).unwrap();
    let (buffer, _) = Returned::by(&slow);
    let fast = Bdev::open(&format!("secondn{FAST}")).unwrap();
    while read(&fast, 0).is_err() {
        rmi::sleep(SHORT);
    }
    buffer.assert_untouched();
    drop((slow, fast));
    detach_bdev("second");
}

fn one_that_cannot_be_reset_is_cut_off_for_good() {
    let fast = Controller::connect(ADDRESS)
        .unwrap()
        .namespace(FAST)
        .unwrap();
    turn_off(MEMORY_SPACE);
    assert_eq!(read(&fast, 0).unwrap_err().kind(), ErrorKind::Offline);
    drop(fast);
    assert_mentions(Controller::connect(ADDRESS).unwrap_err(), &["cut off"]);
    assert_mentions(attach_bdev(ADDRESS).unwrap_err(), &["cut off"]);
    assert_eq!(command_register() & BUS_MASTER, 0);
}

/// Runs in the guest, on reactor 0.
pub fn check() {
    two_reactors_share_its_queue_and_no_bdev_gets_it();
    a_command_that_times_out_never_reaches_its_buffer();
    one_that_is_no_longer_ready_fails_without_a_timeout();
    a_bdev_keeps_controllers_off_and_times_out();
    one_that_cannot_be_reset_is_cut_off_for_good();
}
