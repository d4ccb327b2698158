//! Exact numbers, in any of their usual spellings.

/// A decimal without its sign. Commas and spaces are part of it only between groups of digits.
pub const DECIMAL: &str = concat!(
    r"(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+\b|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}\b|",
    r"[1-9][0-9]{0,2}(?: [0-9]{3})+\b|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)",
);

const MAGNITUDES: [(&str, i64); 5] =
    [("hundred", 2), ("thousand", 3), ("million", 6), ("billion", 9), ("trillion", 12)];

/// `digits * 10^exponent / denominator`. Each value has one form, so `==` compares values.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Number {
    is_negative: bool,
    /// With no zero at either end, so empty for 0.
    digits: String,
    exponent: i64,
    /// Shares no factor with 10 or with `digits`.
    denominator: u128,
}

/// The pattern of all that [`Number::parse`] reads, with no capturing group.
pub fn pattern() -> String {
    let signed = format!("[-+]?{DECIMAL}");
    let fraction = format!(r"(?:[0-9]+ ?)?\\frac\{{{signed}\}}\{{{signed}\}}");
    let quotient = format!("(?:[0-9]+ )?{DECIMAL} ?/ ?{signed}");
    let power = r"(?:[eE][-+]?[0-9]+| ?(?:\\times|\\cdot|[*x]) ?10\^\{[-+]?[0-9]+\})";
    let magnitude = MAGNITUDES.map(|(word, _)| word).join("|");
    format!(r"(?:[-+] ?)?(?:{fraction}|{quotient}|{DECIMAL}{power}?)(?:[ ~]*(?i:{magnitude})\b)?")
}

impl Number {
    /// `text` has been through [`clean`](super::markup::clean). `None` also for a fraction of over
    /// 38 digits.
    pub fn parse(text: &str) -> Option<Self> {
        if !regex!(&format!("^{}$", pattern())).is_match(text) {
            return None;
        }
        let text = text.to_ascii_lowercase();
        let magnitude = |(word, zeros): (&str, i64)| Some((text.strip_suffix(word)?, zeros));
        let (text, zeros) = MAGNITUDES.into_iter().find_map(magnitude).unwrap_or((&text, 0));
        let unsigned = text.trim_matches(['-', '+', ' ', '~']);

        let parts = regex!(r"^(?:([0-9]+) ?)?\\frac\{(.*)\}\{(.*)\}$").captures(unsigned);
        let parts = parts.or_else(|| regex!("^(?:([0-9]+) )?([^ ].*)/(.*)$").captures(unsigned));
        let mut number = match parts {
            Some(parts) => {
                let whole = parts.get(1).map_or("0", |whole| whole.as_str()).parse().ok()?;
                Self::fraction(whole, &Self::decimal(&parts[2])?, &Self::decimal(&parts[3])?)?
            }
            None => Self::decimal(unsigned)?,
        };
        number.is_negative ^= text.starts_with('-') && !number.digits.is_empty();
        Some(number.times_ten_to(zeros))
    }

    fn decimal(text: &str) -> Option<Self> {
        let text = text.replace([',', ' '], "");
        let parts =
            regex!(r"^([-+]?)([0-9]*)\.?([0-9]*)(?:e(.*)|.*10\^\{(.*)\})?$").captures(&text)?;
        let power =
            parts.get(4).or(parts.get(5)).map_or(Ok(0), |power| power.as_str().parse::<i32>());
        let exponent = i64::from(power.ok()?) - parts[3].len() as i64;
        Some(Self::new(&parts[1] == "-", &[&parts[2], &parts[3]].concat(), exponent, 1))
    }

    /// `whole + top / bottom`, where the last two are decimals.
    fn fraction(whole: u128, top: &Self, bottom: &Self) -> Option<Self> {
        let shift = top.exponent - bottom.exponent;
        let scaled = |number: &Self, zeros: i64| {
            let digits: u128 = format!("0{}", number.digits).parse().ok()?;
            digits.checked_mul(10u128.checked_pow(zeros.max(0).try_into().ok()?)?)
        };
        let mut denominator = scaled(bottom, -shift).filter(|&denominator| denominator > 0)?;
        let mut numerator = scaled(top, shift)?.checked_add(whole.checked_mul(denominator)?)?;
        let common = greatest_common_divisor(numerator, denominator);
        (numerator, denominator) = (numerator / common, denominator / common);
        let mut exponent = 0;
        for (factor, other) in [(2, 5), (5, 2)] {
            while denominator.is_multiple_of(factor) {
                denominator /= factor;
                numerator = numerator.checked_mul(other)?;
                exponent -= 1;
            }
        }
        let is_negative = top.is_negative != bottom.is_negative;
        Some(Self::new(is_negative, &numerator.to_string(), exponent, denominator))
    }

    fn new(is_negative: bool, digits: &str, exponent: i64, denominator: u128) -> Self {
        let zeros = digits.len() - digits.trim_end_matches('0').len();
        let digits = digits.trim_matches('0').to_owned();
        let is_negative = is_negative && !digits.is_empty();
        Self { is_negative, digits, exponent: 0, denominator }.times_ten_to(exponent + zeros as i64)
    }

    pub fn times_ten_to(self, power: i64) -> Self {
        let exponent = if self.digits.is_empty() { 0 } else { self.exponent + power };
        Self { exponent, ..self }
    }

    /// Whether `self`, which was written as `text`, is what a float has made of `other`, as
    /// 0.3333333333333333 is of a third and 0.30000000000000004 of 0.3.
    pub fn is_float_of(&self, text: &str, other: &Self) -> bool {
        const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
        let (own, others) = (self.approximate(), other.approximate());
        let is_large = own.abs() > LARGEST_EXACT;
        text.contains('.')
            && (16..=17).contains(&self.digits.len())
            // An answer with as many digits is compared by them.
            && (other.digits.len() < 16 || (is_large && other.digits.len() > 17))
            && (self.exponent < 0 || is_large)
            && (own - others).abs() <= 2.0 * f64::EPSILON * own.abs()
    }

    fn approximate(&self) -> f64 {
        let sign = if self.is_negative { "-" } else { "" };
        let decimal = format!("{sign}0{}e{}", self.digits, self.exponent);
        decimal.parse::<f64>().unwrap_or(f64::NAN) / self.denominator as f64
    }

    /// With no separators and no needless zeros. `None` if that would be endless or very long.
    pub fn as_decimal(&self) -> Option<String> {
        if self.denominator != 1 || self.exponent.abs() > 100 {
            return None;
        }
        let sign = if self.is_negative { "-" } else { "" };
        let places = self.exponent.min(0).unsigned_abs() as usize;
        let digits = self.digits.clone() + &"0".repeat(self.exponent.max(0) as usize);
        let digits = format!("{digits:0>width$}", width = places + 1);
        let (whole, part) = digits.split_at(digits.len() - places);
        Some(format!("{sign}{whole}{}{part}", if places > 0 { "." } else { "" }))
    }
}

fn greatest_common_divisor(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
