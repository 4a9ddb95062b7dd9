//! A cpufreq tree in a temporary folder.

use std::fs;
use std::path::Path;

pub const FOUND: u32 = 2_900_000;

/// Gives `cpus` one policy, with frequencies from 1 to 3 GHz.
pub fn add_policy(root: &Path, cpus: &[usize], listed: Option<&str>) {
    let policy = root.join(format!("cpufreq/policy{}", cpus[0]));
    fs::create_dir_all(&policy).unwrap();
    let files = [
        ("cpuinfo_min_freq", 1_000_000),
        ("cpuinfo_max_freq", 3_000_000),
        ("scaling_min_freq", 1_000_000),
        ("scaling_max_freq", FOUND),
        ("scaling_cur_freq", 2_345_678),
    ];
    for (file, khz) in files {
        fs::write(policy.join(file), format!("{khz}\n")).unwrap();
    }
    if let Some(listed) = listed {
        fs::write(policy.join("scaling_available_frequencies"), listed).unwrap();
    }
    for cpu in cpus {
        let folder = root.join(format!("cpu{cpu}"));
        fs::create_dir_all(&folder).unwrap();
        std::os::unix::fs::symlink(&policy, folder.join("cpufreq")).unwrap();
    }
}

/// 0 while it is being written.
pub fn cap(root: &Path, cpu: usize) -> u32 {
    let text = fs::read_to_string(root.join(format!("cpu{cpu}/cpufreq/scaling_max_freq")));
    text.unwrap().trim().parse().unwrap_or(0)
}
