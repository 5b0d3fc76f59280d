"""A bot's documents, for the tests."""

FAQ = """\
# The Gull Inn

## Stables
Horses are stabled behind the inn for two coins a night, with hay and a rub-down included.

## The attic
Guests report a ghost in the attic, who rattles chains after midnight. She has never hurt anyone.

## Meals
Vegetarian guests can have lentil stew or mushroom pie. Supper is served from six until nine.

## Paying
We take silver and copper, and settle bills each morning. No credit is given to sailors.

## Baths
Hot water is carried up on Saturdays. Towels and soap cost one copper more.
"""
