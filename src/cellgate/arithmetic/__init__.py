"""What is computed, written once over `Lanes` and independent of any schedule or device."""
