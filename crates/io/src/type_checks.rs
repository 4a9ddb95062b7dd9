//! What the unsafe code relies on the compiler to refuse.
//!
//! A list that writes has no second handle:
//!
//! ```compile_fail,E0599
//! fn f(bufs: rmi_io::BufsMut<'_>) { bufs.clone(); }
//! ```
//!
//! Write data stays read-only:
//!
//! ```compile_fail,E0277
//! fn f(bufs: rmi_io::Bufs<'_>) -> rmi_io::BufsMut<'_> { bufs.into() }
//! ```
//!
//! Shared slices make no list that writes:
//!
//! ```compile_fail,E0277
//! fn f<'a>(slices: &'a [std::io::IoSliceMut<'a>]) -> rmi_io::BufsMut<'a> { slices.into() }
//! ```
//!
//! A split or chunked list is gone:
//!
//! ```compile_fail,E0382
//! fn f(mut bufs: rmi_io::BufsMut<'_>) { let _chunks = bufs.chunks(1); bufs.fill(0); }
//! ```
//!
//! Its segments are lent once:
//!
//! ```compile_fail,E0499
//! fn f(mut bufs: rmi_io::BufsMut<'_>) { drop((bufs.iter_mut(), bufs.iter_mut())); }
//! ```
//!
//! It does not change under a view:
//!
//! ```compile_fail,E0502
//! fn f(mut bufs: rmi_io::BufsMut<'_>) { let view = bufs.as_bufs(); bufs.fill(0); view.len(); }
//! ```
//!
//! A list does not outlive its buffer, whose block the pool reuses:
//!
//! ```compile_fail,E0505
//! fn f(buffer: rmi_io::IoBuf) { let bufs = buffer.bufs(); drop(buffer); bufs.len(); }
//! ```
//!
//! Nor does it outlive its array of slices:
//!
//! ```compile_fail,E0515
//! fn f(bytes: &[u8]) -> rmi_io::Bufs<'_> {
//!     let slices = [std::io::IoSlice::new(bytes)];
//!     (&slices).into()
//! }
//! ```
//!
//! That array does not change under it:
//!
//! ```compile_fail,E0506
//! fn f(mut slices: [std::io::IoSliceMut<'_>; 1]) {
//!     let bufs = rmi_io::BufsMut::from(&mut slices);
//!     slices = [std::io::IoSliceMut::new(&mut [])];
//!     bufs.len();
//! }
//! ```
//!
//! Buffers, lists, files and sockets all cross reactors, and a list's life can be shortened:
//!
//! ```
//! use rmi_io::{Bufs, BufsMut, IoBuf, fs, net, signal};
//! fn crosses<T: Send + Sync>() {}
//! crosses::<(IoBuf, Bufs<'_>, BufsMut<'_>, fs::File, signal::Signals)>();
//! crosses::<(net::TcpListener, net::TcpStream, net::UnixListener, net::UnixStream)>();
//! crosses::<net::UnixDatagram>();
//! fn shorten<'a>(lists: (Bufs<'static>, BufsMut<'static>)) -> (Bufs<'a>, BufsMut<'a>) { lists }
//! ```
