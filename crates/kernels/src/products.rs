//! Which way f32 matrices are multiplied on a CPU that has [faster ways](crate::cpu::winograd).

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tch::{Kind, Tensor};

use crate::cpu::winograd::{self, Repacked};
use crate::cpu::{Element, Isa, Mat, MatMut, Store};

/// What the caller can allow in return for speed.
#[derive(Clone, Default)]
pub enum Products {
    /// Nothing: each value is a plain sum of products.
    #[default]
    Plain,
    /// A row's rounding may depend on the rows beside it, and a NaN may spread to one of them.
    Bulk,
    /// Right-hand operands are weights that do not change while the copies live.
    Repacked(Copies),
}

/// By the weight's address and layout. The weight is held, so that no other can take its address.
#[derive(Clone, Default)]
pub struct Copies(Rc<RefCell<HashMap<Place, (Tensor, Repacked)>>>);

impl Copies {
    /// Whether a weight whose shorter side has this length gets one.
    pub fn suit(side: usize) -> bool {
        side >= Repacked::LEAST_SIDE
    }
}

type Place = [usize; 5];

/// The right-hand operand of a product.
#[derive(Clone, Copy)]
pub(crate) enum Right<'a> {
    Just(&'a Tensor),
    Transposed(&'a Tensor),
}

impl<'a> Right<'a> {
    pub fn view<T: Element>(self) -> Mat<'a, T> {
        match self {
            Self::Just(tensor) => Mat::of(tensor),
            Self::Transposed(tensor) => Mat::of(tensor).t(),
        }
    }
}

thread_local!(static CURRENT: RefCell<Products> = RefCell::default());

/// Puts back the former choice when it is dropped.
#[must_use]
pub struct Chosen(Products);

impl Drop for Chosen {
    fn drop(&mut self) {
        CURRENT.set(std::mem::take(&mut self.0));
    }
}

impl Products {
    /// Makes it hold for this thread's products.
    pub fn choose(&self) -> Chosen {
        Chosen(CURRENT.replace(self.clone()))
    }
}

/// `None` where the plain product must serve.
pub(crate) fn fast(isa: Isa, c: &mut Tensor, a: &Tensor, b: Right, store: Store) -> Option<()> {
    if [a.kind(), c.kind()] != [Kind::Float; 2] {
        return None;
    }
    let (left, right) = (Mat::of(a), b.view());
    CURRENT.with_borrow(|products| match products {
        Products::Bulk if winograd::is_large(left, right) => {
            winograd::strassen(isa, MatMut::of(c), left, right, store);
            Some(())
        }
        Products::Repacked(Copies(copies)) if Copies::suit(right.height().min(right.width())) => {
            let (Right::Just(weight) | Right::Transposed(weight)) = b;
            let mut copies = copies.borrow_mut();
            let new = || (weight.shallow_clone(), Repacked::new(isa, right.t()));
            let (_, copy) = copies.entry(right.place()).or_insert_with(new);
            copy.multiply(MatMut::of(c), left, store);
            Some(())
        }
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    fn product(a: &Tensor, b: &Tensor) -> Option<Tensor> {
        let mut c = a.mm(b).zero_();
        fast(Isa::best(), &mut c, a, Right::Just(b), Store::Overwrite).map(|()| c)
    }

    fn projection(x: &Tensor, w: &Tensor) -> Option<Tensor> {
        let mut y = x.mm(&w.tr()).zero_();
        fast(Isa::best(), &mut y, x, Right::Transposed(w), Store::Overwrite).map(|()| y)
    }

    #[test]
    fn a_choice_holds_for_large_products_until_it_is_dropped() {
        let (a, b) = (noise(1, &[200, 200]), noise(2, &[200, 200]));
        let chosen = Products::Bulk.choose();
        assert!(product(&a.narrow(0, 0, 8), &b).is_none());
        drop(Products::Plain.choose());
        assert_close(&product(&a, &b).unwrap(), &a.mm(&b), 2e-6);
        drop(chosen);
        assert!(product(&a, &b).is_none());
    }

    #[test]
    fn views_of_one_weight_get_copies_of_their_own() {
        let (x, w) = (noise(1, &[3, 200]), noise(2, &[200, 200]));
        let _chosen = Products::Repacked(Copies::default()).choose();
        for view in [w.tr(), w.narrow(1, 0, 150), w.shallow_clone(), w.tr()] {
            assert_close(&product(&x, &view).unwrap(), &x.mm(&view), 2e-6);
        }
        for view in [w.shallow_clone(), w.narrow(0, 0, 150)] {
            assert_close(&projection(&x, &view).unwrap(), &x.mm(&view.tr()), 2e-6);
        }
    }
}
