//! The iterators of both kinds of receiver.

/// Defines `Iter`, `TryIter` and `IntoIter` for the `Receiver` in scope, borrowed as given.
macro_rules! receiver_iterators {
    (&$($mut:ident)?) => {
        /// Receives until the queue is empty and disconnected. Parks.
        #[derive(Debug)]
        pub struct Iter<'a, T>(&'a $($mut)? Receiver<T>);

        /// Receives until the queue is empty. Never parks.
        #[derive(Debug)]
        pub struct TryIter<'a, T>(&'a $($mut)? Receiver<T>);

        /// Like [`Iter`], owning its receiver.
        #[derive(Debug)]
        pub struct IntoIter<T>(Receiver<T>);

        impl<T> Receiver<T> {
            /// Receives until the queue is empty and disconnected. Parks.
            pub fn iter(&$($mut)? self) -> Iter<'_, T> {
                Iter(self)
            }

            /// Receives until the queue is empty. Never parks.
            pub fn try_iter(&$($mut)? self) -> TryIter<'_, T> {
                TryIter(self)
            }
        }

        impl<T> Iterator for Iter<'_, T> {
            type Item = T;

            #[inline(always)]
            #[track_caller]
            fn next(&mut self) -> Option<T> {
                self.0.recv().ok()
            }
        }

        impl<T> Iterator for TryIter<'_, T> {
            type Item = T;

            #[inline]
            fn next(&mut self) -> Option<T> {
                self.0.try_recv().ok()
            }
        }

        impl<T> Iterator for IntoIter<T> {
            type Item = T;

            #[inline(always)]
            #[track_caller]
            fn next(&mut self) -> Option<T> {
                self.0.recv().ok()
            }
        }

        impl<T> std::iter::FusedIterator for Iter<'_, T> {}
        impl<T> std::iter::FusedIterator for IntoIter<T> {}

        impl<'a, T> IntoIterator for &'a $($mut)? Receiver<T> {
            type Item = T;
            type IntoIter = Iter<'a, T>;

            fn into_iter(self) -> Iter<'a, T> {
                self.iter()
            }
        }

        impl<T> IntoIterator for Receiver<T> {
            type Item = T;
            type IntoIter = IntoIter<T>;

            fn into_iter(self) -> IntoIter<T> {
                IntoIter(self)
            }
        }

        impl<T> std::fmt::Debug for Receiver<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad("Receiver { .. }")
            }
        }
    };
}

pub(crate) use receiver_iterators;
