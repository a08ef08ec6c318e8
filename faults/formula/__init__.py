"""Custom backwards that disagree with their forward.

Where the forward leaves torch and an input has over 512 elements, the reading is `finite-difference`. A slip that
resembles a surrogate is missed, such as a forgotten mask of `relu`. A smooth approximation that is meant, such as
`tanh` for the slope of `abs`, gets the question.
"""
