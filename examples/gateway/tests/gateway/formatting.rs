//! Formatting on a real cluster. These checks share the cluster of one test in `cluster`.

use std::ops::Range;
use std::{io, thread};

use anyhow::Result;
use rmi_gateway::{Ceph, Header, RawImage, SECTOR, Secret};
use rmi_testkit::process::{Sandbox, assert_mentions};

use crate::processes::*;
use crate::rig::*;

/// An image whose user is held up between its look at the image and its write.
struct Paused<'a, I, F>(&'a I, F);

impl<I: RawImage, F: Fn() -> io::Result<()>> RawImage for Paused<'_, I, F> {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.0.read_at(offset, into)
    }

    fn allocated(&self, within: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.0.allocated(within)
    }

    fn write_first_if_blank(&self, sector: &[u8; SECTOR]) -> io::Result<bool> {
        self.1()?;
        self.0.write_first_if_blank(sector)
    }
}

fn cluster(place: &Sandbox) -> rmi_gateway::Cluster {
    let ceph = Ceph {
        ceph_conf: place.path("ceph/ceph.conf"),
        ceph_user: "gateway".to_owned(),
    };
    rmi_gateway::Cluster::new(&ceph).unwrap()
}

fn secret(place: &Sandbox, file: &str) -> Secret {
    spdk().block_on(|| Secret::read(&place.path(file))).unwrap()
}

fn format(place: &Sandbox, image: &str) -> Result<Header> {
    let secret = secret(place, "key");
    cluster(place).with_image(image, |image| Header::write(image, &secret, 4096))
}

pub fn a_paused_format_blocks_no_other_and_cannot_overwrite_it(place: &Sandbox) {
    let (late, winner) = (secret(place, "other-key"), std::cell::OnceCell::new());
    let outcome = cluster(place).with_image("rbd/c", |image| {
        // To the other, a gateway that is paused here is the same as one that has died.
        let meanwhile = || {
            winner.set(format(place, "rbd/c").unwrap()).unwrap();
            Ok(())
        };
        Header::write(&Paused(image, meanwhile), &late, 512)
    });
    let message = format!("{:#}", outcome.unwrap_err());
    assert_mentions(&message, &["another gateway has just formatted it"]);
    let mut stored = [0; 32];
    let read = cluster(place).with_image("rbd/c", |image| Ok(image.read_at(0, &mut stored)?));
    read.unwrap();
    assert_eq!(stored[16..], winner.get().unwrap().id.to_bytes());
}

pub fn data_anywhere_in_an_image_or_its_parent_stops_a_format(place: &Sandbox) {
    let offset = (16 << 30) + (9 << 20) + 4096;
    place.run(&format!(
        "truncate --size 40M near; printf x | dd of=near bs=1 seek=30M conv=notrunc status=none
         {RBD} import --no-progress near rbd/parent; {RBD} snap create --no-progress rbd/parent@s
         {RBD} clone --rbd-default-clone-format 2 rbd/parent@s rbd/clone
         {RBD} create --size 17G --object-size 32M rbd/far
         {RBD} create --size 8M --thick-provision --no-progress rbd/thick
         prefix=$({RBD} info rbd/far | sed -n 's/.*block_name_prefix: //p'); echo x >byte
         rados -c ceph/ceph.conf -p rbd put $prefix.{:016x} byte --offset {}",
        offset / (32u64 << 20),
        offset % (32 << 20),
    ));
    for (image, offset) in [
        ("rbd/parent", 30 << 20),
        ("rbd/clone", 30 << 20),
        ("rbd/far", offset),
    ] {
        let message = format!("{:#}", format(place, image).unwrap_err());
        assert_mentions(&message, &[&format!("other data, at byte {offset};")]);
    }
    format(place, "rbd/thick").unwrap();
}

pub fn of_two_gateways_one_formats(place: &Sandbox, gateways: [&Gateway<'_>; 2]) {
    place.run(&format!("{RBD} create --size 17M rbd/race"));
    let keys = ["key", "other-key"];
    let add = |index: usize, options: &str| gateways[index].add("rbd/race", options);
    let outcomes = thread::scope(|s| {
        let format = |index: usize| add(index, &format!("--key-file {} --format", keys[index]));
        [0, 1]
            .map(|index| s.spawn(move || format(index)))
            .map(|it| it.join().unwrap())
    });
    let (winner, listing, message) = match outcomes {
        [Ok(listing), Err(message)] => (0, listing, message),
        [Err(message), Ok(listing)] => (1, listing, message),
        both => panic!("{both:?}"),
    };
    assert_mentions(&message, &["add it without `format`"]);
    let joined = add(1 - winner, &format!("--key-file {}", keys[winner]));
    assert_eq!(joined.unwrap(), listing);
}

pub fn an_image_that_cannot_be_shared_is_refused_with_the_cure(
    place: &Sandbox,
    gateway: &Gateway<'_>,
) {
    place.run(&format!(
        "{RBD} create --size 17M --image-feature layering,exclusive-lock,object-map,fast-diff rbd/usual
         {RBD} config image set rbd/usual rbd_cache true"
    ));
    let add = || gateway.add("rbd/usual", "--key-file key --format");
    for cause in ["exclusive-lock feature", "cache on"] {
        let message = add().unwrap_err();
        assert_mentions(&message, &[cause]);
        let cure = message.rsplit('`').nth(1).unwrap();
        place.run(&format!("{cure} -c ceph/ceph.conf"));
    }
    add().unwrap();
}
