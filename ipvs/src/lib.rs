//! A typed, batched, async client for Linux IPVS over generic netlink.
