//! The notation of the three crates' lists of released items. Nothing here is ever run.

#![allow(unused_macros)]

use std::marker::PhantomData;

/// Stands for a value of any type.
pub fn any<T>() -> T {
    unreachable!("the list is only compiled")
}

/// Lets a type be compared exactly, which an assignment would not do because it coerces.
pub const fn type_of<T: ?Sized>(_: &T) -> PhantomData<T> {
    PhantomData
}

/// `NAME: Type;`
macro_rules! constants {
    ($($name:path: $type:ty;)*) => {
        $(const _: std::marker::PhantomData<$type> = $crate::macros::type_of(&$name);)*
    };
}

/// `Alias = Type;`
macro_rules! aliases {
    ($($alias:ty = $type:ty;)*) => {
        $(const _: std::marker::PhantomData<$alias> = std::marker::PhantomData::<$type>;)*
    };
}

/// `Type { field: Type }`, for a struct that has private fields too.
macro_rules! public_fields {
    ($($name:ty { $($field:tt: $type:ty),* })*) => {
        $($(const _: fn(&$name) -> std::marker::PhantomData<$type> =
            |value| $crate::macros::type_of(&value.$field);)*)*
    };
}

/// `Type { field: Type }`, for a struct that users can build, so that no field may be added.
macro_rules! structs {
    ($($name:ty { $($field:tt: $type:ty),* })*) => {$(
        public_fields! { $name { $($field: $type),* } }
        const _: fn($name) = |value| {
            type Struct = $name;
            let Struct { $($field: _),* } = value;
        };
    )*};
}

/// `Type { Unit, Tuple(Type), Named { field: Type } }`, for a `non_exhaustive` enum.
macro_rules! variants {
    ($($name:ty {
        $($variant:ident $(($($item:ty),*))? $({ $($field:ident: $type:ty),* })?),*
    })*) => {$(
        const _: fn() = || {
            type Enum = $name;
            $(let _: Enum = Enum::$variant
                $(($($crate::any::<$item>()),*))?
                $({ $($field: $crate::any::<$type>()),* })?;)*
        };
    )*};
}

/// As `variants`, for an enum that users can match in full, so that no variant may be added.
macro_rules! enums {
    ($($name:ty { $($variant:ident $(($($items:tt)*))? $({ $($fields:tt)* })?),* })*) => {$(
        variants! { $name { $($variant $(($($items)*))? $({ $($fields)* })?),* } }
        const _: fn($name) = |value| {
            type Enum = $name;
            match value {
                $(Enum::$variant { .. } => {})*
            }
        };
    )*};
}

/// `Type: Trait, Trait;`. A trait stands for its supertraits too.
macro_rules! implements {
    ($($type:ty: $($bound:path),+;)*) => {$(
        const _: () = {
            const fn check<T: $($bound +)+>() {}
            check::<$type>();
        };
    )*};
}

/// `fn path[generics](argument: Type) -> Type;`, after `async` or `const` where that applies.
/// Each becomes a function of that signature which calls the released one.
macro_rules! functions {
    () => {};
    (@one [$($qualifier:tt)?] [$($await:tt)*] $($name:ident)::+ $([$($generics:tt)*])?
        ($($argument:ident: $type:ty),*) $(-> $output:ty)?
    ) => {
        const _: () = {
            $($qualifier)? fn call<$($($generics)*)?>($($argument: $type),*) $(-> $output)? {
                $($name)::+($($argument),*) $($await)*
            }
        };
    };
    (fn $($name:ident)::+ $([$($generics:tt)*])? ($($arguments:tt)*) $(-> $output:ty)?;
        $($rest:tt)*
    ) => {
        functions!(@one [] [] $($name)::+ $([$($generics)*])? ($($arguments)*) $(-> $output)?);
        functions!($($rest)*);
    };
    (const fn $($name:ident)::+ ($($arguments:tt)*) $(-> $output:ty)?; $($rest:tt)*) => {
        functions!(@one [const] [] $($name)::+ ($($arguments)*) $(-> $output)?);
        functions!($($rest)*);
    };
    (async fn $($name:ident)::+ $([$($generics:tt)*])? ($($arguments:tt)*) $(-> $output:ty)?;
        $($rest:tt)*
    ) => {
        functions!(
            @one [async] [.await] $($name)::+ $([$($generics)*])? ($($arguments)*) $(-> $output)?
        );
        functions!($($rest)*);
    };
}
