from tests.strict_plans import strict_plans as strict_plans
