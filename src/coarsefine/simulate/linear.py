"""Linear theory in a flat ΛCDM universe. Lengths are in Mpc/h, and wavenumbers in h/Mpc."""

from dataclasses import dataclass

import numpy as np

from coarsefine.data.rows import Array

OMEGA_BARYON = 0.048
CMB_KELVIN = 2.7255


@dataclass(frozen=True)
class Cosmology:
    omega_m: float
    sigma_8: float
    n_s: float
    h: float

    def power(self, k: Array) -> Array:
        """Return today's linear matter spectrum. Spheres of 8 Mpc/h deviate by sigma_8."""
        log_q = np.linspace(np.log(1e-4), np.log(1e2), 2000)
        q = np.exp(log_q)
        window = 3 * (np.sin(8 * q) - 8 * q * np.cos(8 * q)) / (8 * q) ** 3
        variance = np.trapezoid(q**3 * self._shape(q) * window**2, log_q) / (2 * np.pi**2)
        return self._shape(k) * self.sigma_8**2 / variance

    def growth(self, redshift: float) -> float:
        """Return the amplitude of the growing mode, as a share of today's."""
        return self._growth(1 / (1 + redshift)) / self._growth(1.0)

    def matter_fraction(self, redshift: float) -> float:
        """Return Ω_m at `redshift`."""
        matter = self.omega_m * (1 + redshift) ** 3
        return matter / (matter + 1 - self.omega_m)

    def _growth(self, scale: float) -> float:
        # H(a) ∫ da / (a H)³, with a³ H² = Ω_m + Ω_Λ a³.
        a = np.linspace(0, scale, 1000)
        cubed = self.omega_m + (1 - self.omega_m) * a**3
        return float(np.sqrt(cubed[-1] / scale**3) * np.trapezoid((a / cubed) ** 1.5, a))

    def _shape(self, k: Array) -> Array:
        """Return k^n T², with Eisenstein and Hu's (1998) T without acoustic wiggles."""
        matter, baryons = self.omega_m * self.h**2, OMEGA_BARYON * self.h**2
        share = baryons / matter
        horizon = 44.5 * np.log(9.83 / matter) / np.sqrt(1 + 10 * baryons**0.75)
        alpha = 1 - 0.328 * np.log(431 * matter) * share + 0.38 * np.log(22.3 * matter) * share**2
        damping = alpha + (1 - alpha) / (1 + (0.43 * k * self.h * horizon) ** 4)
        q = k * (CMB_KELVIN / 2.7) ** 2 / (self.omega_m * self.h * damping)
        log = np.log(2 * np.e + 1.8 * q)
        return k**self.n_s * (log / (log + (14.2 + 731 / (1 + 62.5 * q)) * q**2)) ** 2
