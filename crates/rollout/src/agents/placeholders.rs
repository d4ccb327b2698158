//! A custom loop's sequences, which have a plain placeholder for each token of an image.

use ferl_base::count;
use ferl_media::{Lease, is_visual};

use crate::episode::Trajectory;

/// What a sequence may lack of its images.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Whole,
    /// It may have been cut to a length, within an image or before some.
    MayBeCut,
}

/// Gives the placeholders in `ids` the visual ids of `images`, in order. A placeholder that the model
/// sampled after the same tokens stays as it is. An image that is cut off is removed.
pub(super) fn place_images(
    mut ids: Vec<u32>,
    placeholder: u32,
    images: &[Lease],
    trajectory: &Trajectory,
    ending: Ending,
) -> Result<Vec<u32>, String> {
    let sampled = sampled_placeholders(&ids, placeholder, trajectory);
    let is_slot = |at: &usize| ids[*at] == placeholder && !sampled.contains(at);
    let slots = Vec::from_iter((0..ids.len()).filter(is_slot));
    let needed: usize = images.iter().map(|image| image.ids.len()).sum();
    if slots.len() > needed || (slots.len() < needed && ending == Ending::Whole) {
        let (found, given) = (count(slots.len(), "placeholder"), count(images.len(), "image"));
        return Err(format!(
            "the ids have {found}, and {given} with {needed} came with them; give all images so \
             far, in order, and take their ids from self.processor or self.apply_chat_template"
        ));
    }
    let mut left = &slots[..];
    for (number, image) in (1..).zip(images) {
        let Some((own, rest)) = left.split_at_checked(image.ids.len()) else {
            ids.truncate(left.first().map_or(ids.len(), |&start| start));
            break;
        };
        if !follows_layout(own, image) {
            return Err(format!(
                "image {number} has {}, which the ids do not have in its place; give the images \
                 in the order in which they are shown, at the sizes that gave the ids",
                count(own.len(), "placeholder")
            ));
        }
        own.iter().zip(image.ids.clone()).for_each(|(&at, id)| ids[at] = id);
        left = rest;
    }
    Ok(ids)
}

/// Whether no text comes within any of the image's runs of placeholders, which lie at `positions`.
fn follows_layout(mut positions: &[usize], image: &Lease) -> bool {
    image.layout.grids.iter().all(|grid| {
        let run = positions.split_off(..grid.tokens() as usize).unwrap_or_default();
        run.windows(2).all(|pair| pair[0] + 1 == pair[1])
    })
}

/// The positions at which a path that begins as `ids` does has a placeholder of the model's own.
fn sampled_placeholders(ids: &[u32], placeholder: u32, trajectory: &Trajectory) -> Vec<usize> {
    let plain = |id: u32| if is_visual(id) { placeholder } else { id };
    let in_paths = trajectory.paths.iter().flat_map(|path| {
        let shared = path.tokens().zip(ids).take_while(move |&(&own, &id)| plain(own) == id);
        shared.enumerate().filter(|(_, (own, _))| **own == placeholder).map(|(at, _)| at)
    });
    in_paths.collect()
}

#[cfg(test)]
mod tests {
    use ferl_media::testing::{PLACEHOLDER as P, StandIn};
    use ferl_media::{MediaStore, Source};
    use ferl_protocol::TokenData;

    use super::*;

    #[test]
    fn each_image_takes_its_own_placeholders_and_none_that_was_sampled() {
        let store = MediaStore::new(Box::new(StandIn::default()));
        let images = ["ab", "cde"].map(|file| store.add(&Source::image(file.into())).unwrap());
        let [a, c] = images.each_ref().map(|image| image.ids.start);
        let mut trajectory = Trajectory::default();
        trajectory.add(0, &[1, a, a + 1, 2].into(), &[P], &TokenData::sampled(&[-1.0]));
        let place = |ids: &[u32], images: &[Lease], ending| {
            place_images(ids.into(), P, images, &trajectory, ending)
        };

        let plain = [1, P, P, 2, P, 3, P, P, P, 4];
        let visual = [1, a, a + 1, 2, P, 3, c, c + 1, c + 2, 4];
        assert_eq!(place(&plain, &images, Ending::Whole).unwrap(), visual);
        for length in [6, 7, 8] {
            assert_eq!(place(&plain[..length], &images, Ending::MayBeCut).unwrap(), visual[..6]);
            assert!(place(&plain[..length], &images, Ending::Whole).is_err());
        }
        let refusal = |images: &[Lease]| place(&plain, images, Ending::MayBeCut).unwrap_err();
        assert!(refusal(&[]).contains("have 5 placeholders, and 0 images"));
        assert!(refusal(&[images[1].clone(), images[0].clone()]).contains("image 1 has 3"));
    }
}
