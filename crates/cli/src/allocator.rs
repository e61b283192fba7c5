//! The program's allocator on Linux. Elsewhere it is the system's.
//!
//! A short-lived process spends much of its time in page faults. On the benchmark suite, jemalloc
//! with huge pages is as fast as mimalloc and touches 25% less memory; glibc takes 50% longer.

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

// SAFETY: jemalloc reads this symbol as a pointer to a C string, and its own definition is weak.
#[unsafe(export_name = "_rjem_malloc_conf")]
#[used]
static OPTIONS: &[u8; 11] = b"thp:always\0";
