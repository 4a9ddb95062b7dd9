//! Core lists, counts and sizes, as SPDK's users type them.

use std::collections::BTreeSet;

/// The kernel's largest configuration.
const MAX_CPUS: usize = 8192;

/// CPU numbers, ascending and without repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cores(pub Vec<usize>);

/// Reads `0x3`, `0-1`, `0,1` or `[0,1]`.
pub fn cores(text: &str) -> Result<Cores, String> {
    let text = text.trim();
    let cores = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(mask) => core_mask(mask),
        None => {
            let bracketed = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
            core_list(bracketed.unwrap_or(text).trim())
        }
    };
    match cores {
        Ok(cores) if cores.is_empty() => Err("no cores are named".to_owned()),
        Ok(cores) => Ok(Cores(cores.into_iter().collect())),
        Err(cause) => Err(cause),
    }
    .map_err(|cause| format!("{cause}; write a list such as 0,1 or 0-3, or a mask such as 0x3"))
}

/// Like [`cores`], for `-m`, after which SPDK takes bare digits as a hexadecimal mask.
pub fn mask(text: &str) -> Result<Cores, String> {
    let is_bare = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    cores(&if is_bare {
        format!("0x{text}")
    } else {
        text.to_owned()
    })
}

fn core_mask(digits: &str) -> Result<BTreeSet<usize>, String> {
    let mut cores = BTreeSet::new();
    let digits = digits.chars().rev().filter(|c| !matches!(c, ',' | '_'));
    for (place, digit) in digits.enumerate() {
        let bits = digit.to_digit(16);
        let bits = bits.ok_or_else(|| format!("`{digit}` is not a hexadecimal digit"))?;
        let set_bits = (0..4).filter(|bit| (bits >> bit) & 1 == 1);
        cores.extend(set_bits.map(|bit| place * 4 + bit));
    }
    Ok(cores)
}

fn core_list(list: &str) -> Result<BTreeSet<usize>, String> {
    let number = |text: &str| match text.trim().parse::<usize>() {
        Ok(cpu) if cpu < MAX_CPUS => Ok(cpu),
        Ok(cpu) => Err(format!("CPU {cpu} is absent: Linux has at most {MAX_CPUS}")),
        Err(_) => Err(format!("`{}` is not a CPU number", text.trim())),
    };
    let mut cores = BTreeSet::new();
    for item in list.split_terminator(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last) = (number(first)?, number(last)?);
        if first > last {
            return Err(format!("the range {first}-{last} runs backwards"));
        }
        cores.extend(first..=last);
    }
    Ok(cores)
}

/// Reads `10M`, `2.5k`, `10_000_000` or `10,000,000`. The suffixes are powers of 1,000.
pub fn count<N: TryFrom<u64>>(text: &str) -> Result<N, String> {
    scaled(text.trim(), 1000)
        .map_err(|cause| format!("{cause}; write a count such as 1000, 10k, 10M or 10_000_000"))
}

/// Reads `64M`, `64MiB` or `1g`. The suffixes are powers of 1,024.
pub fn size<N: TryFrom<u64>>(text: &str) -> Result<N, String> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.strip_suffix("ib").or(text.strip_suffix('b'));
    scaled(number.unwrap_or(&text), 1024)
        .map_err(|cause| format!("{cause}; write a size such as 4096, 128K, 64MiB or 1g"))
}

fn scaled<N: TryFrom<u64>>(text: &str, base: u128) -> Result<N, &'static str> {
    const NOT_A_NUMBER: &str = "this is not a number";
    const TOO_LARGE: &str = "this is too large";
    let suffix = text.chars().last().map(|last| last.to_ascii_lowercase());
    let (number, unit) = match suffix.and_then(|suffix| "kmgtp".find(suffix)) {
        Some(power) => (text[..text.len() - 1].trim(), base.pow(power as u32 + 1)),
        None => (text, 1),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    // "1,5M" may mean one and a half, and "1.000" a thousand.
    if whole.split(',').skip(1).any(|group| group.len() != 3) || unit == 1 && !fraction.is_empty() {
        return Err("this is ambiguous, or not a whole number");
    }
    let digits = whole.replace([',', '_'], "") + fraction;
    if digits.is_empty() || !digits.bytes().all(|digit| digit.is_ascii_digit()) {
        return Err(NOT_A_NUMBER);
    }
    let digits: u128 = digits.parse().map_err(|_| TOO_LARGE)?;
    let value = digits.checked_mul(unit).ok_or(TOO_LARGE)?;
    let divisor = 10u128.checked_pow(fraction.len() as u32);
    let divisor = divisor.filter(|&divisor| value.is_multiple_of(divisor));
    let value = value / divisor.ok_or("this is not a whole number")?;
    let value = u64::try_from(value).map_err(|_| TOO_LARGE)?;
    N::try_from(value).map_err(|_| TOO_LARGE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmi_testkit::time_limit;

    #[test]
    fn core_lists_read_as_spdk_users_type_them() {
        let _limit = time_limit();
        for text in ["0x3", "0X03", "0-1", "0,1", "[0,1]", " [ 1, 0-1 ] "] {
            assert_eq!(cores(text), Ok(Cores(vec![0, 1])), "{text}");
        }
        assert_eq!([mask("3"), mask("0-1")], [cores("0,1"), cores("0x3")]);
        assert_eq!(cores("3"), Ok(Cores(vec![3])));
        assert_eq!(cores("0x1,00000000,00000010"), Ok(Cores(vec![4, 64])));
    }

    #[test]
    fn a_bad_core_list_names_its_cause() {
        let _limit = time_limit();
        for (text, cause) in [
            ("", "no cores"),
            ("[]", "no cores"),
            ("0x0", "no cores"),
            ("0xg", "`g`"),
            ("3-1", "backwards"),
            ("0,one", "`one`"),
            ("[0", "`[0`"),
            ("0-99999999999", "absent"),
        ] {
            assert!(cores(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn counts_are_decimal_and_sizes_are_binary() {
        let _limit = time_limit();
        for text in ["10M", "10m", "10_000_000", "10,000,000", "10000k", "0.01G"] {
            assert_eq!(count(text), Ok(10_000_000u64), "{text}");
        }
        for text in ["64M", "64MiB", "64 mb", "65536k", "67108864", "0.0625g"] {
            assert_eq!(size(text), Ok(64u64 << 20), "{text}");
        }
    }

    #[test]
    fn a_doubtful_number_is_refused() {
        let _limit = time_limit();
        for text in [
            "",
            "M",
            "-1",
            "1,5M",
            "1.000",
            "1.0001k",
            "1e6",
            "99999999T",
            "é",
        ] {
            assert!(count::<u64>(text).is_err(), "{text}");
        }
        assert!(count::<u8>("1k").unwrap_err().contains("too large"));
    }
}
