//! Matrix products on row-major slices. They run on one thread, so equal inputs give equal bits.

/// A view of a slice as a matrix. Every element that `rows`, `columns` and `strides` reach lies within `values`.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    strides: [isize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Matrix<'a> {
        Matrix { values, rows: values.len() / columns, columns, strides: [columns as isize, 1] }
    }

    pub fn transposed(self) -> Matrix<'a> {
        Matrix { rows: self.columns, columns: self.rows, strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Overwrites `out` with `self * right`.
    #[allow(unsafe_code)]
    pub fn times(self, right: Matrix<'_>, out: &mut [f32]) {
        assert!(self.columns == right.rows && out.len() == self.rows * right.columns);
        let (m, k, n) = (self.rows, self.columns, right.columns);
        let ([a0, a1], [b0, b1]) = (self.strides, right.strides);
        let (a, b, c) = (self.values.as_ptr(), right.values.as_ptr(), out.as_mut_ptr());
        // SAFETY: `new` and `transposed` keep each matrix within its slice, and `out` has m * n elements.
        unsafe { matrixmultiply::sgemm(m, k, n, 1.0, a, a0, a1, b, b0, b1, 0.0, c, n as isize, 1) };
    }
}
