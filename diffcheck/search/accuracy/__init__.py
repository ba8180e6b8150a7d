"""The accuracy test. It finds results that have no wrong element, yet are worse as a whole than a sound kernel's."""
