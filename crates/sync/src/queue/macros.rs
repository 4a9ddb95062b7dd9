//! `select!`, on top of [`Select`](super::Select).

/// Parks until one of several operations is ready, and runs its arm, as in `crossbeam-channel`.
///
/// | Arm | Runs when |
/// | --- | --- |
/// | `recv(source) -> pattern => body` | a [`Selectable`](crate::queue::Selectable) is ready |
/// | `send(sender, message) -> pattern => body` | the send is done; only then is `message` evaluated |
/// | `default => body` | nothing is ready now |
/// | `default(timeout) => body` | nothing was ready in time |
///
/// If several are ready, one is chosen at random. With a plain `default` it never parks.
///
/// ```
/// use rmi_sync::{IVar, queue::{self, select}};
/// # use rmi_runtime as rmi;
///
/// rmi::Runtime::new()?.block_on(|| {
///     let (_sender, requests) = queue::unbounded::<u32>();
///     let config = IVar::<String>::new();
///     let worker = rmi::spawn(|| 42);
///     let answer = select! {
///         recv(requests) -> request => request.unwrap(),
///         recv(config) -> text => text.parse().unwrap(),
///         recv(rmi::CancelToken::current()) -> () => 0,
///         recv(worker) -> () => worker.join().unwrap(),
///     };
///     assert_eq!(answer, 42);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! __select {
    ($($arms:tt)*) => {{
        #[allow(unused_imports)]
        use $crate::queue::Selectable as _;
        $crate::__select_arms!(@head new [] [] $($arms)*)
    }};
}

/// Like [`select!`](crate::queue::select), but chooses the earliest arm that is ready.
#[doc(hidden)]
#[macro_export]
macro_rules! __select_biased {
    ($($arms:tt)*) => {{
        #[allow(unused_imports)]
        use $crate::queue::Selectable as _;
        $crate::__select_arms!(@head new_biased [] [] $($arms)*)
    }};
}

/// Reads the arms one by one, carrying the constructor, the cases so far and the default. Each
/// case is bound in a `match`, which keeps its temporaries alive, under names of its own.
#[doc(hidden)]
#[macro_export]
macro_rules! __select_arms {
    (@head $new:ident $cases:tt $default:tt , $($rest:tt)*) => {
        $crate::__select_arms!(@head $new $cases $default $($rest)*)
    };
    (@head $new:ident $cases:tt $default:tt
        recv($source:expr $(,)?) -> $pattern:pat => $($rest:tt)*
    ) => {
        match $source.__as_selectable() {
            end => $crate::__select_arms!(
                @body $new $cases $default (recv end index ($pattern) ()) $($rest)*
            ),
        }
    };
    (@head $new:ident $cases:tt $default:tt
        send($sender:expr, $message:expr $(,)?) -> $pattern:pat => $($rest:tt)*
    ) => {
        match $sender.__as_sender() {
            end => $crate::__select_arms!(
                @body $new $cases $default (send end index ($pattern) (, $message)) $($rest)*
            ),
        }
    };
    (@head $new:ident $cases:tt [] default $(())? => $($rest:tt)*) => {
        $crate::__select_arms!(@body $new $cases [] (default try_select()) $($rest)*)
    };
    (@head $new:ident $cases:tt [] default($timeout:expr $(,)?) => $($rest:tt)*) => {
        $crate::__select_arms!(@body $new $cases [] (default select_timeout($timeout)) $($rest)*)
    };
    (@head $new:ident [$(($kind:ident $end:ident $index:ident $($rest:tt)*))+] []) => {
        $crate::__select_arms!(@head $new [$(($kind $end $index $($rest)*))+] [
            __select(|index| {
                $(if index == $index {
                    return $crate::raw::Operation::reserve($end);
                })+
                ::core::option::Option::None
            })
            { ::core::unreachable!() }
        ])
    };
    (@head $new:ident
        [$(($kind:ident $end:ident $index:ident ($pattern:pat) ($($message:tt)*) $body:tt))*]
        [$method:ident $arguments:tt $default:tt]
    ) => {{
        let mut select = $crate::queue::Select::$new();
        $(let $index = select.$kind($end);)*
        let selected = select.$method $arguments;
        ::core::mem::drop(select);
        // Each branch consumes `selected` whole, which ends its borrows before the body runs.
        $(if selected.as_ref().is_ok_and(|operation| operation.index() == $index) {
            #[allow(clippy::let_unit_value)]
            let $pattern = selected.unwrap().$kind($end $($message)*);
            $body
        } else)* {
            ::core::mem::drop(selected);
            $default
        }
    }};
    (@head $($unknown:tt)*) => {
        ::core::compile_error!(
            "select! takes the arms `recv(source) -> pattern => body`, \
             `send(sender, message) -> pattern => body`, and at most one `default => body` or \
             `default(timeout) => body`"
        )
    };

    (@body $new:ident $cases:tt $default:tt $head:tt { $($body:tt)* } $($rest:tt)*) => {
        $crate::__select_arms!(@keep $new $cases $default $head { $($body)* } $($rest)*)
    };
    (@body $new:ident $cases:tt $default:tt $head:tt $body:expr $(, $($rest:tt)*)?) => {
        $crate::__select_arms!(@keep $new $cases $default $head $body $($($rest)*)?)
    };

    (@keep $new:ident $cases:tt [] (default $($how:tt)*) $body:tt $($rest:tt)*) => {
        $crate::__select_arms!(@head $new $cases [$($how)* $body] $($rest)*)
    };
    (@keep $new:ident [$($case:tt)*] $default:tt ($($head:tt)*) $body:tt $($rest:tt)*) => {
        $crate::__select_arms!(@head $new [$($case)* ($($head)* $body)] $default $($rest)*)
    };
}
