//! The lab and the scenarios that judge a service proxy by real packets.
