from modelyard.documents.built_in_prompts import built_in


def test_the_built_in_prompts_differ_and_give_no_loss():
    prompts = built_in()
    assert len({example.asked[-1]["content"] for example in prompts}) == len(prompts) == 60
    assert not any(example.reference or example.scored_turns for example in prompts)
    roles = {said["role"] for example in prompts[:16] for said in example.messages}
    assert roles == {"system", "user", "assistant"}
