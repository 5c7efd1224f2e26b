//! Arrow's extension types, whose stored values mean something else than they seem to.

use arrow_schema::{DataType, Field};
use chrono::{DateTime, TimeDelta};
use fulmen_decision::json::Json;

const PERIOD_TYPE: &str = "pandas.period";
/// How the names of the types start whose stored values say all that there is to say.
const PLAIN_TYPES: [&str; 3] = ["arrow.json", "pandas.interval", "datasets."];
/// The days on which a week may end, from the one whose week 1 ends on 4 January 1970.
const LAST_WEEKDAYS: [&str; 7] = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];
const SECONDS_PER_DAY: i64 = 86_400;

/// The frequency of a column of pandas' `Period`. Its cells count such periods from 1970.
#[derive(Clone, Copy)]
pub(super) enum Period {
    Year,
    Quarter,
    Month,
    /// `last_day` is an index in [`LAST_WEEKDAYS`].
    Week {
        last_day: usize,
    },
    /// A day or a part of one, with its length and the format in which pandas prints it.
    Fixed {
        seconds: i64,
        format: &'static str,
    },
}

impl Period {
    /// The frequency of `field`, if it holds periods of a usual one.
    pub fn of(field: &Field) -> Option<Self> {
        if field.extension_type_name()? != PERIOD_TYPE {
            return None;
        }
        let metadata = Json::parse(field.extension_type_metadata()?).ok()?;
        // A period of several units, such as `2M`, is counted and printed as its first unit.
        let frequency = metadata.get("freq")?.as_str()?;
        let frequency = frequency.trim_start_matches(|character: char| character.is_ascii_digit());
        let (unit, anchor) = frequency.split_once('-').unwrap_or((frequency, "SUN"));
        let fixed = |seconds, format| Self::Fixed { seconds, format };
        Some(match unit {
            "Y" | "A" => Self::Year,
            "Q" => Self::Quarter,
            "M" => Self::Month,
            "W" => Self::Week {
                last_day: LAST_WEEKDAYS.iter().position(|&day| day == anchor)?,
            },
            "D" => fixed(SECONDS_PER_DAY, "%Y-%m-%d"),
            "h" | "H" => fixed(3600, "%Y-%m-%d %H:%M"),
            "min" | "T" => fixed(60, "%Y-%m-%d %H:%M"),
            "s" | "S" => fixed(1, "%Y-%m-%d %H:%M:%S"),
            _ => return None,
        })
    }

    /// The period with this number as pandas prints it, or `None` if it is out of range.
    pub fn spell(self, ordinal: i64) -> Option<String> {
        let year = |per_year: i64| ordinal.div_euclid(per_year).checked_add(1970);
        Some(match self {
            Self::Year => year(1)?.to_string(),
            Self::Quarter => format!("{}Q{}", year(4)?, ordinal.rem_euclid(4) + 1),
            Self::Month => format!("{}-{:02}", year(12)?, ordinal.rem_euclid(12) + 1),
            Self::Week { last_day } => {
                let days = ordinal.checked_mul(7)?.checked_add(last_day as i64 - 4)?;
                let last = DateTime::from_timestamp(days.checked_mul(SECONDS_PER_DAY)?, 0)?;
                let first = last.checked_sub_signed(TimeDelta::days(6))?;
                format!("{}/{}", first.date_naive(), last.date_naive())
            }
            Self::Fixed { seconds, format } => {
                let start = DateTime::from_timestamp(ordinal.checked_mul(seconds)?, 0)?;
                start.format(format).to_string()
            }
        })
    }
}

/// The name of an extension type in `field`, or inside it, whose stored values would mislead.
pub(super) fn opaque_type(field: &Field) -> Option<&str> {
    if let Some(name) = field.extension_type_name()
        && !PLAIN_TYPES.iter().any(|plain| name.starts_with(plain))
    {
        return Some(name);
    }
    match field.data_type() {
        DataType::Struct(fields) => fields.iter().find_map(|field| opaque_type(field)),
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => opaque_type(item),
        _ => None,
    }
}
