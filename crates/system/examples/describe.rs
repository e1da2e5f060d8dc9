//! Prints what blockdraft would use on this machine.

fn main() -> Result<(), &'static str> {
    let cache = blockdraft_system::user_cache().ok_or("this user has no home")?;
    println!("{} threads", blockdraft_system::performance_cores());
    println!("caches in {}", blockdraft_system::quoted(&cache.to_string_lossy()));
    Ok(())
}
