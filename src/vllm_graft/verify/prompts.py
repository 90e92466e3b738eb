"""Openings that leave a model many ways to go on, so that its probabilities are not all near 1."""

PROMPTS = (
    "The lighthouse keeper opened the letter and",
    "Here is a short Python module that schedules jobs with priorities:\n\n",
    "Erkläre in einigen Absätzen, warum der Himmel blau ist.\n\n",
    "To show that there are infinitely many primes of the form 4k + 3,",
    "请介绍一下长江沿岸的几座城市。\n\n",
    "Minutes of the allotment society's spring meeting\n\n1.",
    "-- A query for the ten customers whose spending grew most last year\n",
    "Tres recetas sencillas para una cena de invierno:\n\n",
)
