//! One nftables table as typed values, applied atomically and updated by element.
