//! `rmi::fs` in a simulation, and a `FileDevice` behind an NBD server.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rmi::CancelToken;
use rmi::block::{self, BlockDevice, DeviceId, FileDevice, Info, WriteOptions};
use rmi::fs::{self, File};
use rmi::io::{Bufs, BufsMut};
use rmi::nbd::{Listener, Server};
use rmi::net::TcpStream;
use rmi::sim::{self, Checker, Machine, Simulation};
use rmi::sync::Mutex;
use rmi_testkit::nbd;

/// Everything that `look` finds, over many seeds, when a crash has followed `act`.
fn outcomes<T: Ord + Send + 'static>(act: fn() -> io::Result<()>, look: fn() -> T) -> Vec<T> {
    let _limit = rmi_testkit::time_limit();
    let run = move || {
        let machine = Machine::new("store");
        machine.start(1, act).join().unwrap().unwrap();
        machine.crash();
        machine.start(1, look).join().unwrap()
    };
    let found = (0..150).map(|seed| Simulation::new().run(seed, run).unwrap());
    Vec::from_iter(BTreeSet::from_iter(found))
}

fn text(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|_| "absent".into())
}

fn store(path: &str, text: &str) -> io::Result<()> {
    fs::write(path, text)?;
    sync(path)
}

fn sync(path: &str) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[test]
fn a_new_name_lasts_only_once_its_folder_is_synced() {
    assert_eq!(
        outcomes(|| store("a", "one"), || text("/a")),
        ["absent", "one"]
    );
    assert_eq!(
        outcomes(|| store("a", "one").and(sync(".")), || text("a")),
        ["one"]
    );
    let in_a_new_folder = || {
        fs::create_dir_all("d/e")
            .and(store("d/e/a", "one"))
            .and(sync("d/e"))
    };
    assert_eq!(
        outcomes(in_a_new_folder, || text("d/e/a")),
        ["absent", "one"]
    );
    let moved = || {
        fs::create_dir_all("d")
            .and(store("d/a", "one"))
            .and(fs::rename("d", "e"))
            .and(sync("."))
    };
    assert_eq!(outcomes(moved, || text("e/a")), ["absent", "one"]);
    let removed = || store("a", "one").and(sync("/")).and(fs::remove_file("a"));
    assert_eq!(outcomes(removed, || text("a")), ["absent", "one"]);
}

#[test]
fn replacing_a_file_by_a_rename_needs_both_syncs() {
    fn replace(syncs_file: bool, syncs_folder: bool) -> io::Result<()> {
        store("a", "old")
            .and(sync("."))
            .and(fs::write("draft", "new"))?;
        syncs_file.then(|| sync("draft")).transpose()?;
        fs::rename("draft", "a")?;
        syncs_folder.then(|| sync(".")).transpose().map(drop)
    }
    assert_eq!(outcomes(|| replace(true, true), || text("a")), ["new"]);
    assert_eq!(
        outcomes(|| replace(true, false), || text("a")),
        ["new", "old"]
    );
    assert_eq!(
        outcomes(|| replace(false, true), || text("a")),
        ["", "\0\0\0", "new"]
    );
}

#[test]
fn unsynced_writes_are_lost_kept_or_torn_between_sectors() {
    let act = || {
        let file = File::create_new("a")?;
        file.write_all_at(&[1; 1536], 0)
            .and(file.sync_data())
            .and(sync("."))?;
        file.write_all_at(&[2; 1024], 0)
            .and(file.punch_hole(0, 512))
    };
    let look = || {
        Vec::from_iter(
            fs::read("a")
                .unwrap()
                .chunks(512)
                .map(|it| it[0].min(it[511])),
        )
    };
    let expected = [
        [0, 1, 1],
        [0, 2, 1],
        [1, 1, 1],
        [1, 2, 1],
        [2, 1, 1],
        [2, 2, 1],
    ];
    assert_eq!(outcomes(act, look), expected);
    let forced = || {
        let mut file = File::options()
            .write(true)
            .create(true)
            .mode(0o444)
            .custom_flags(libc::O_DSYNC)
            .open("a")?;
        sync(".").and(file.write_all(b"new"))
    };
    assert_eq!(outcomes(forced, || text("a")), ["new"]);
    let emptied = || {
        store("a", "old")
            .and(sync("."))
            .and(File::create("a").map(drop))
    };
    assert_eq!(outcomes(emptied, || text("a")), ["", "\0\0\0", "old"]);
}

#[test]
fn a_machine_has_its_own_files_which_go_with_the_simulation_and_a_crash_frees_its_locks() {
    let _limit = rmi_testkit::time_limit();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("lock");
    let run = move || {
        let [east, west] = ["east", "west"].map(Machine::new);
        let hold = |machine: &Machine, time| {
            let path = path.clone();
            machine.start(1, move || {
                let file = File::options()
                    .write(true)
                    .create(true)
                    .open(&path)
                    .unwrap();
                File::open(path.parent().unwrap())
                    .unwrap()
                    .sync_all()
                    .and(file.lock())
                    .unwrap();
                CancelToken::current().wait_timeout(time);
                std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap()
            })
        };
        hold(&east, Duration::MAX);
        rmi::sleep(Duration::from_secs(1));
        hold(&west, Duration::ZERO).join().unwrap();
        assert!(
            hold(&east, Duration::ZERO)
                .join_timeout(Duration::from_secs(1))
                .is_err()
        );
        east.crash();
        hold(&east, Duration::ZERO).join().unwrap()
    };
    let on_the_host = Simulation::new().run(0, run).unwrap();
    assert!(!on_the_host.exists() && folder.path().read_dir().unwrap().next().is_none());
}

const SIZE: u64 = 64 << 10;

fn open_disk() -> FileDevice {
    FileDevice::options()
        .create_if_missing(SIZE)
        .open("disk.img")
        .unwrap()
}

#[test]
fn a_file_device_has_the_same_id_after_a_crash_and_in_a_replay() {
    let _limit = rmi_testkit::time_limit();
    let run = || {
        let [east, west] = ["east", "west"].map(Machine::new);
        let id = |machine: &Machine| {
            machine
                .start(1, || Box::leak(Box::new(open_disk())).info().id)
                .join()
                .unwrap()
        };
        let ids = [id(&east), id(&west)];
        east.crash();
        assert!(id(&east) == ids[0] && ids[0] != ids[1]);
        ids
    };
    assert_eq!(
        Simulation::new().run(0, run).unwrap(),
        Simulation::new().run(0, run).unwrap()
    );
}

/// An NBD client with one request at a time, which fails once its connection has.
struct Remote {
    stream: Mutex<TcpStream>,
    sends_flushes: bool,
}

impl Remote {
    fn connect(sends_flushes: bool) -> io::Result<Self> {
        let mut stream = TcpStream::connect("server:10809")?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.read_exact(&mut [0; 18])?;
        stream.write_all(
            &[
                &3u32.to_be_bytes()[..],
                &nbd::option(nbd::OPT_EXPORT_NAME, 0, &[]),
            ]
            .concat(),
        )?;
        stream.read_exact(&mut [0; 10])?;
        Ok(Self {
            stream: Mutex::new(stream),
            sends_flushes,
        })
    }

    fn call(
        &self,
        command: u32,
        offset: u64,
        payload: &[u8],
        into: &mut [u8],
    ) -> block::Result<()> {
        let (mut stream, mut reply) = (self.stream.lock(), [0; 16]);
        let request = [
            &nbd::request(command, 0, offset, payload.len() + into.len()),
            payload,
        ]
        .concat();
        let outcome = stream
            .write_all(&request)
            .and_then(|()| stream.read_exact(&mut reply))
            .and_then(|()| {
                assert_eq!(reply[4..8], [0; 4]);
                stream.read_exact(into)
            });
        Ok(outcome.inspect_err(|_| drop(stream.shutdown(rmi::net::Shutdown::Both)))?)
    }
}

impl BlockDevice for Remote {
    fn info(&self) -> Info {
        Info::new(DeviceId::from_name("remote"), SIZE, 512)
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> block::Result<()> {
        let mut bytes = vec![0; into.len()];
        self.call(nbd::READ, offset, &[], &mut bytes)
            .map(|()| into.copy_from_slice(&bytes))
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        self.call(
            nbd::WRITE | if options.fua { nbd::FUA } else { 0 },
            offset,
            &from.to_vec(),
            &mut [],
        )
    }

    fn flush(&self) -> block::Result<()> {
        let command = if self.sends_flushes {
            nbd::FLUSH
        } else {
            nbd::READ
        };
        self.call(command, 0, &[], &mut [])
    }
}

fn serve_through_crashes(sends_flushes: bool) {
    let (server, checker) = (Machine::new("server"), Checker::new(0..SIZE));
    let restart = || {
        server.start(2, || {
            let builder = Server::builder()
                .allow_unauthenticated(true)
                .export("", open_disk());
            let _server = builder
                .start(Listener::bind("0.0.0.0:10809").unwrap())
                .unwrap();
            CancelToken::current().wait();
        });
        rmi::sleep(Duration::from_millis(10));
        Remote::connect(sends_flushes).unwrap()
    };
    for _ in 0..3 {
        let remote = restart();
        checker.verify(&remote);
        rmi::scope(|s| {
            s.spawn(|| checker.drive(&remote, 3, 40));
            rmi::sleep(Duration::from_micros(sim::random(0..15_000)));
            checker.crash(&server);
        });
    }
    checker.verify(&restart());
    assert!(checker.sectors_checked() > 0);
}

#[test]
fn a_file_behind_an_nbd_server_keeps_its_contract_and_a_client_that_skips_flushes_is_caught() {
    let _limit = rmi_testkit::time_limit();
    let simulation = Simulation::new().seeds(0..30);
    simulation.check(|| serve_through_crashes(true));
    let failure = || {
        simulation
            .try_check(|| serve_through_crashes(false))
            .unwrap_err()
    };
    assert_eq!(failure().cause, failure().cause);
    assert!(failure().cause.contains("found"), "{}", failure());
}
