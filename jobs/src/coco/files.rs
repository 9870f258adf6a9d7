//! An annotations file and a detections file, checked against each other and sorted by image.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::json::{self, Entry, Id, List, Scalar, Sink};
use super::matching::{Detection, Truth};

const SWAPPED: &str = "Give the annotations first, and then the detections";

/// Numbers the ids that a file uses, in the order in which they come.
#[derive(Default)]
struct Ids {
    numbers: HashMap<Id, u32>,
    last: Option<(Id, u32)>,
}

impl Ids {
    fn number(&mut self, id: Id) -> u32 {
        if self.last.as_ref().is_none_or(|(last, _)| *last != id) {
            let next = self.numbers.len() as u32;
            self.last = Some((id.clone(), *self.numbers.entry(id).or_insert(next)));
        }
        self.last.as_ref().map_or(0, |(_, number)| *number)
    }

    /// Each id, and its position in `known`.
    fn look_up<'a>(&'a self, known: &[Id]) -> Vec<(&'a Id, Option<usize>)> {
        let ids: BTreeMap<_, _> = self.numbers.iter().map(|(id, number)| (number, id)).collect();
        ids.into_values().map(|id| (id, known.binary_search(id).ok())).collect()
    }
}

/// A file's boxes. Their images and categories are numbered by `Ids`.
struct Boxes<T> {
    list: Option<List>,
    images: Ids,
    categories: Ids,
    image_of: Vec<u32>,
    items: Vec<T>,
}

impl<T> Default for Boxes<T> {
    fn default() -> Self {
        let (list, images, categories, image_of, items) = Default::default();
        Boxes { list, images, categories, image_of, items }
    }
}

impl<T: Copy> Boxes<T> {
    /// The entry's category and box.
    fn read(&mut self, entry: &Entry<'_>) -> Result<(i64, [f64; 4]), String> {
        self.image_of.push(self.images.number(entry.image_id.id("image_id")?));
        let category = self.categories.number(entry.category_id.id("category_id")?);
        let items = entry.bbox.as_ref().ok_or("it has no \"bbox\"")?;
        if items.1 != 4 {
            return Err(format!("its \"bbox\" has {} numbers, and must be [x, y, width, height]", items.1));
        }
        let mut bbox = [0.0; 4];
        for (number, item) in bbox.iter_mut().zip(&items.0) {
            *number = item.number("bbox")?.ok_or("its \"bbox\" has a null")?;
        }
        Ok((category.into(), bbox))
    }

    /// Sorts the items by image, and leaves out those whose image or category is unknown.
    fn sort(mut self, images: &[Id], categories: &[Id], category_of: fn(&mut T) -> &mut i64) -> Sorted<T> {
        let (own_images, own_categories) = (self.images.look_up(images), self.categories.look_up(categories));
        let mut strays = [None, None];
        let places = self.items.iter_mut().zip(&self.image_of).enumerate().map(|(index, (item, &image))| {
            let found = [own_images[image as usize], own_categories[*category_of(item) as usize]];
            for (stray, (id, _)) in strays.iter_mut().zip(found).filter(|(_, (_, known))| known.is_none()) {
                let place = || self.list.unwrap_or(List::Whole).place(index);
                stray.get_or_insert_with(|| Stray { first: place(), id: id.clone(), count: 0 }).count += 1;
            }
            *category_of(item) = found[1].1? as i64;
            Some((found[0].1? as u32, index as u32))
        });
        let mut order: Vec<_> = places.flatten().collect();
        order.sort();
        let starts = (0..=images.len()).map(|image| order.partition_point(|&(of, _)| (of as usize) < image)).collect();
        Sorted { items: order.iter().map(|&(_, index)| self.items[index as usize]).collect(), starts, strays }
    }
}

/// The entries that name an image or a category which the annotations do not list.
struct Stray {
    first: String,
    id: Id,
    count: usize,
}

struct Sorted<T> {
    items: Vec<T>,
    /// Where each image's items start, and where the last one's end.
    starts: Vec<usize>,
    /// By image, and by category.
    strays: [Option<Stray>; 2],
}

#[derive(Default)]
struct Annotations {
    images: Option<BTreeSet<Id>>,
    names: BTreeMap<Id, String>,
    boxes: Boxes<Truth>,
    has_id_0: bool,
}

impl Sink for Annotations {
    fn open(&mut self, list: List) -> Result<(), String> {
        match list {
            List::Whole => return Err(format!("it is a list, as a detections file is. {SWAPPED}")),
            List::Images => self.images = Some(BTreeSet::new()),
            List::Annotations => self.boxes.list = Some(list),
            List::Categories => {}
        }
        Ok(())
    }

    fn take(&mut self, list: List, entry: &Entry<'_>) -> Result<(), String> {
        match (list, &entry.name) {
            (List::Images, _) => _ = self.images.get_or_insert_default().insert(entry.id.id("id")?),
            (List::Categories, Scalar::Text(name)) => _ = self.names.insert(entry.id.id("id")?, name.to_string()),
            (List::Categories, _) => _ = self.names.insert(entry.id.id("id")?, String::new()),
            _ => {
                let (category, bbox) = self.boxes.read(entry)?;
                let area = entry.area.number("area")?.unwrap_or(bbox[2] * bbox[3]);
                let crowd = entry.iscrowd.number("iscrowd")?.is_some_and(|crowd| crowd != 0.0);
                let truth = Truth { category, bbox, area, crowd };
                truth.check()?;
                self.boxes.items.push(truth);
                self.has_id_0 |= entry.id.id("id") == Ok(Id::Number(0));
            }
        }
        Ok(())
    }
}

impl Sink for Boxes<Detection> {
    fn open(&mut self, list: List) -> Result<(), String> {
        self.list = Some(list).filter(|list| matches!(list, List::Whole | List::Annotations)).or(self.list);
        Ok(())
    }

    fn take(&mut self, list: List, entry: &Entry<'_>) -> Result<(), String> {
        if self.list == Some(list) {
            let (category, bbox) = self.read(entry)?;
            let score = entry.score.number("score")?.ok_or_else(|| match list {
                List::Whole => "it has no \"score\"".to_owned(),
                _ => format!("it has no \"score\", so this looks like an annotations file. {SWAPPED}"),
            })?;
            let detection = Detection { category, bbox, score };
            detection.check()?;
            self.items.push(detection);
        }
        Ok(())
    }
}

/// A file's contents, and a digest of its bytes.
fn read<S: Sink>(path: &Path) -> Result<(S, u64), String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let digest = xxh3_64_with_seed(&bytes, 0);
    Ok((json::read(&bytes).map_err(|problem| format!("{}: {problem}", path.display()))?, digest))
}

/// Images in the order of their ids. Categories are numbered from 0, in the order of theirs.
pub struct Dataset {
    truths: Sorted<Truth>,
    detections: Sorted<Detection>,
    /// Each category's id, as JSON, and its name.
    pub categories: Vec<(String, String)>,
    /// Oddities in the files that do not prevent a result.
    pub warnings: Vec<String>,
    pub(super) digest: u64,
}

impl Dataset {
    /// An error names the file and the entry.
    pub fn read(annotations: &Path, detections: &Path) -> Result<Dataset, String> {
        let (truth, found) = std::thread::scope(|scope| {
            let truth = scope.spawn(|| read::<Annotations>(annotations));
            let found = read::<Boxes<Detection>>(detections);
            (truth.join().expect("reading does not panic"), found)
        });
        let ((Annotations { images, mut names, boxes, has_id_0 }, first), (found, second)) = (truth?, found?);
        let (annotations, detections) = (annotations.display(), detections.display());
        let images =
            images.ok_or_else(|| format!("{annotations}: it has no \"images\", so it is not COCO annotations"))?;
        boxes.list.ok_or_else(|| format!("{annotations}: it has no \"annotations\" to compare the detections with"))?;
        found.list.ok_or_else(|| format!("{detections}: it is not a list of detections"))?;
        if names.is_empty() {
            names.extend(boxes.categories.numbers.keys().map(|id| (id.clone(), String::new())));
        }
        let (images, categories): (Vec<_>, Vec<_>) = (images.into_iter().collect(), names.keys().cloned().collect());
        let truths = boxes.sort(&images, &categories, |truth| &mut truth.category);
        let found = found.sort(&images, &categories, |detection| &mut detection.category);
        if let Some(Stray { first, id, count }) = &found.strays[0] {
            return Err(format!(
                "{detections}: {first}: its image_id {id} is not among the images of {annotations}. Detections for \
                 unknown images: {count}"
            ));
        }

        let strays = [
            (&annotations, "image_id", &truths.strays[0]),
            (&annotations, "category_id", &truths.strays[1]),
            (&detections, "category_id", &found.strays[1]),
        ];
        let warnings = strays.into_iter().filter_map(|(file, key, stray)| {
            let Stray { first, id, count } = stray.as_ref()?;
            Some(format!(
                "{file}: {first}: its {key} {id} is not listed in {annotations}. Such entries are left out: {count}"
            ))
        });
        let zero = format!(
            "{annotations}: an annotation has the id 0. pycocotools counts a match with that one as a miss, so its \
             numbers may be a little lower than these"
        );
        let warnings = warnings.chain(has_id_0.then_some(zero)).collect();
        let quoted =
            |id: Id| if let Id::Text(text) = id { serde_json::Value::from(text).to_string() } else { id.to_string() };
        let categories = names.into_iter().map(|(id, name)| (quoted(id), name)).collect();
        Ok(Dataset { truths, detections: found, categories, warnings, digest: first ^ second.rotate_left(1) })
    }

    pub fn images(&self) -> usize {
        self.truths.starts.len() - 1
    }

    pub fn image(&self, image: usize) -> (&[Truth], &[Detection]) {
        let Dataset { truths, detections, .. } = self;
        (
            &truths.items[truths.starts[image]..truths.starts[image + 1]],
            &detections.items[detections.starts[image]..detections.starts[image + 1]],
        )
    }
}
