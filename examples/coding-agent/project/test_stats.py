import unittest

from stats import median


class MedianTest(unittest.TestCase):
    def test_odd_count(self) -> None:
        assert median([9, 1, 5]) == 5

    def test_even_count(self) -> None:
        assert median([4, 1, 3, 2]) == 2.5
